"""Tuned kernels on NEON and SVE, cross-compiled and run under qemu. `--campaign 1` tries every pairing."""

import dataclasses
import re
import runpy
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from compiling import Traced, assert_close

from kernwright import targets
from kernwright.compiler.lowering.plan import make_plan
from kernwright.problem import abi

pytestmark = pytest.mark.needs("aarch64-linux-gnu-g++", "qemu-aarch64")

_GUARD = b"\x7f" * 256
_ROWS, _IMAGE = (5, 147), (2, 3, 9, 41)
OPERATORS = [
    ("rms_norm", _ROWS, (147,)),
    ("add_rms_norm", _ROWS, _ROWS, (147,)),
    ("layer_norm", _ROWS, (147,), (147,)),
    ("softmax", _ROWS),
    ("softmax", (1, 140_001)),
    ("cross_entropy", _ROWS, torch.tensor([0, 146, 7, 7, 64])),
    ("silu_mul", _ROWS, _ROWS),
    ("gelu", _ROWS),
    ("column_sum", _ROWS),
    ("group_norm_silu", (2, 64, 6, 7), (64,), (64,)),
    ("rotary", (2, 3, 5, 38), (5, 38), (5, 38)),
    ("argmax", _ROWS),
    ("cumsum", _ROWS),
    ("max_pool", _IMAGE),
    ("transpose_add", (147, 21), (21, 147)),
    ("depthwise_conv", _IMAGE, (3, 1, 3, 3)),
]


def together(operators, dtypes=(torch.float32,)):
    """One source for them all, since each compile pays for the headers again."""
    generator, calls, arguments = torch.Generator().manual_seed(0), [], []
    for number, (name, *specs) in enumerate(operators):
        function = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "operators" / f"{name}.py")[name]
        calls.append((function, len(arguments), len(specs)))
        dtype = dtypes[number % len(dtypes)]
        arguments += [
            s if torch.is_tensor(s) else torch.randn(s, generator=generator).to(dtype) for s in specs
        ]

    def all_of(*tensors):
        return [function(*tensors[first : first + count]) for function, first, count in calls]

    return Traced(all_of, tuple(arguments))


@cache
def sixteen():
    return together(OPERATORS)


@cache
def halves():
    return together([OPERATORS[3], OPERATORS[2]], (torch.float16, torch.bfloat16))


def run(traced, built, skews):
    """For each skew, in elements: the outcome's tensors by name. Nothing beside a tensor may change."""
    problem, values = traced.graph.problem, traced.callable.arguments(traced.examples)
    dims, signature = {name: values[name] for name in problem.dims}, abi.signature(problem, "cpu")
    tensors = {tensor.name: tensor for tensor in problem.tensors}

    def buffer(tensor, skew):
        size = torch.Size(tensor.shape_at(dims)).numel() * tensor.dtype.size
        data = (
            b"\x7f" * size if tensor.access == "out" else bytes(values[tensor.name].view(torch.uint8).numpy())
        )
        before = _GUARD + b"\x7f" * skew * tensor.dtype.size
        return targets.Buffer(before + data + _GUARD, len(before), size)

    calls = [
        [buffer(tensors[p.name], n) if p.is_pointer else values[p.name] for p in signature] for n in skews
    ]
    for call, outcome in zip(calls, targets.run(built, signature, calls), strict=True):
        assert outcome.failure is None, outcome.failure
        results = {}
        for parameter, given, data in zip(signature, call, outcome.buffers, strict=False):
            assert set(data[: given.start] + data[given.start + given.size :]) == {0x7F}
            tensor, own = tensors[parameter.name], bytearray(data[given.start : given.start + given.size])
            dtype = getattr(torch, tensor.dtype.value)
            results[tensor.name] = torch.frombuffer(own, dtype=dtype).view(tensor.shape_at(dims))
        yield results


def check(traced, arch):
    built = traced.kernel("cpu-tuned", arch).build()
    for results in run(traced, built, skews=(0, 1)):
        assert_close(traced.callable.result(results), traced.function(*traced.examples))
    return built


def vector_loops(built, arch):
    """For each function, whether a loop in it loads whole vectors and computes mostly on them."""
    command = ["aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", built.library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    load, lanes = (
        (r"ld\w+\s+\{?z", r"z\d+\.[sd]")
        if arch in ("sve256", "sve512")
        else (r"ld\w+\s+\{?[qv]", r"\.(4s|2d)")
    )
    found = {}
    for name, body in re.findall(r"^\w+ <(.*)>:\n((?:.+\n)+)", listing, re.MULTILINE):
        code = {int(at, 16): text for at, text in re.findall(r"(\w+):\t(.*)", body)}
        jumps = ((re.match(r"(?:b\.\w+|b|[ct]bn?z)\s.*?(\w+) <", text), at) for at, text in code.items())
        loops = [[code[a] for a in code if int(jump[1], 16) <= a <= at] for jump, at in jumps if jump]
        found[name] = any(
            any(re.match(load, text) for text in loop)
            and sum(bool(re.match(rf"f\w+\s.*{lanes}", text)) for text in loop)
            > sum(bool(re.match(r"f(?!mov|cvt)\w+\s+[sd]\d", text)) for text in loop)
            for loop in loops
        )
    return found


def pairings(request, *usual):
    if not request.config.getoption("campaign") and request.node.callspec.id not in usual:
        pytest.skip("only with --campaign")


@pytest.mark.parametrize("arch", ["neon", "sve128", "sve256", "sve512"])
@pytest.mark.sampled
def test_sixteen_operators_pass_on_vectors(arch, request):
    pairings(request, "neon", "sve256")
    built = check(sixteen(), arch)
    loops, steps = vector_loops(built, arch), make_plan(sixteen().graph, built.target).program.steps
    assert len(steps) >= len(OPERATORS)
    for step in steps:
        names = (f"{step.name}(", f"{step.name.removeprefix('run_')}_thread(")
        assert any(holds for name, holds in loops.items() if name.startswith(names)), step.name


@pytest.mark.needs("clang++")
@pytest.mark.parametrize("arch", ["neon", "sve128", "sve256", "sve512"])
def test_clang(arch, request, monkeypatch):
    pairings(request, "neon", "sve512")
    monkeypatch.setenv("CXX", "clang++")
    for traced in [halves(), *[sixteen()] * bool(request.config.getoption("campaign"))]:
        built = check(traced, arch)
        assert "clang++" in built.command[0] and any(vector_loops(built, arch).values())


@pytest.mark.parametrize("arch", ["neon", "sve128", "sve256", "sve512"])
def test_halves(arch, request):
    pairings(request, "neon", "sve128")
    check(halves(), arch)


@pytest.mark.parametrize("actual", ["sve256", "neon"])
def test_another_vector_length_is_refused(actual):
    built = halves().kernel("cpu-tuned", "sve128").build()
    if built.target.execution == "native":
        pytest.skip("only an emulator can change its vector length")
    elsewhere = dataclasses.replace(built, target=dataclasses.replace(built.target, arch=actual))
    with pytest.raises(AssertionError, match="solve: this CPU lacks the vectors"):
        list(run(halves(), elsewhere, skews=(0,)))


def test_floats_beside_indices_at_512_bits():
    generator = torch.Generator().manual_seed(0)
    x, indices = torch.randn(_ROWS, generator=generator), torch.randint(147, _ROWS, generator=generator)
    check(Traced(lambda x, i: (x.gather(1, i).amax(1), x.T.argmax(0)), (x, indices)), "sve512")
