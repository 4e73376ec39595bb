"""Marks for what a test needs.

`@pytest.mark.needs("hipcc")` skips without the program on a user's machine, and fails in CI.
`@pytest.mark.gpu` skips wherever there is no CUDA device, CI included.
`@pytest.mark.sampled` runs a fixed two fifths of a test's cases, and all of them with `--campaign 1`.
"""

import gc
import os
import shutil
import zlib

import pytest


def pytest_configure(config):
    # Spinning threads and walks over torch's objects would each take a tenth of a parallel run's time.
    if hasattr(config, "workerinput"):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.set_threshold(50_000)
    config.addinivalue_line("markers", "needs(*programs): the test runs these programs")
    config.addinivalue_line("markers", "gpu: the test runs on a CUDA device")
    config.addinivalue_line("markers", "sampled: most of the test's cases run only in a campaign")


def pytest_collection_modifyitems(config, items):
    cases = {}
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("gpu"):
            cases.setdefault(item.function, []).append(item)
    for each in () if config.getoption("campaign") else cases.values():
        each.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in each[-(-2 * len(each) // 5) :]:
            item.add_marker(pytest.mark.skip(reason="runs with --campaign 1"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
    search_path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    for mark in item.iter_markers("needs"):
        for program in mark.args:
            if shutil.which(program, path=search_path) is None:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


@pytest.fixture(autouse=True)
def _gpu_memory_is_returned(request):
    """Parallel workers share the device, and PyTorch would keep what a large test freed."""
    yield
    if request.node.get_closest_marker("gpu"):
        import torch

        torch.cuda.empty_cache()


def pytest_addoption(parser):
    parser.addoption("--campaign", type=int, default=0, help="how many cases each property test tries")
