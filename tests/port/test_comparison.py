"""What is excused as the effect of the order of threads, and what is not."""

import struct
import zlib

import numpy as np
import pytest

from kernwright.port.comparison import compare
from kernwright.port.programs import RECORD
from kernwright.targets.commands import Completed


def run(*buffers, status=0):
    datas = [np.array(words, np.uint32).tobytes() for words in buffers]
    record = b"".join(struct.pack("<3Q", len(data), zlib.crc32(data), len(data)) + data for data in datas)
    return Completed(status=status, stdout="", stderr="", files={RECORD: record})


ONE = 0x3F800000


@pytest.mark.parametrize(
    ("original", "port", "passed"),
    [
        (lambda order: [[order, 1, 2, 3]], lambda order: [[order or 9, 1, 2, 3]], True),
        # A word that depends on the order is still checked.
        (lambda order: [[order, 1, 2, 3]], lambda order: [[9, 1, 2, 3]], None),
        (lambda order: [[order, 1, 2, 3]], lambda order: [[order, 1, 2, 3 if order else 4]], None),
        (lambda order: [[order], [5]], lambda order: [[order], [5 if order else 6]], False),
        (lambda order: [[1], [2]], lambda order: [[2], [1]], False),
        (lambda order: [[1]], lambda order: [[1], [1]], False),
        # As floats these are near. As halves or bytes they are not.
        (lambda order: [[ONE]], lambda order: [[ONE + 50]], False),
    ],
)
def test_results_that_depend_on_the_order_must_agree_in_the_same_order(original, port, passed):
    step = compare("run", lambda order: run(*original(order)), lambda order: run(*port(order)), False, False)
    assert step.passed is passed


def test_runs_that_both_fail_do_not_agree():
    def failing(word):
        return lambda order: run(status=1) if order else run([word])

    assert compare("run", failing(1), failing(2), False, False).passed is None


def test_the_results_of_host_threads_come_in_any_order():
    assert compare("run", lambda _: run([1], [2]), lambda _: run([2], [1]), False, True).passed
    assert compare("run", lambda _: run([1], [2]), lambda _: run([2], [3]), False, True).passed is False
