"""Problems of SOL-ExecBench and FlashInfer-Bench, methods as entries, and a reference's own order."""

import ctypes
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from commands import kernwright as command
from torch.testing import assert_close

import kernwright
from kernwright.errors import BadInput
from kernwright.problem.abi import signature
from kernwright.problem.domains import describe_domains
from kernwright.problem.read import ProblemOptions, read_problem
from kernwright.suite.campaign import find_problems

SWIGLU = Path(__file__).parents[2] / "examples" / "published" / "swiglu"
GATHER = {
    "name": "gather",
    "axes": {n: {"type": "var"} for n in ("rows", "picks", "ends")}
    | {"width": {"type": "const", "value": 8}},
    "constraints": ["ends == rows + 1", "picks == starts[-1].item()", "table.is_contiguous()"],
    "inputs": {
        "table": {"shape": ["rows", "width"], "dtype": "float32"},
        "starts": {"shape": ["ends"], "dtype": "int32"},
        "ids": {"shape": ["picks"], "dtype": "int64"},
        "shift": {"shape": None, "dtype": "int32"},
    },
    "outputs": {
        "picked": {"shape": ["picks", "width"], "dtype": "float32"},
        "counts": {"shape": ["rows"], "dtype": "int32"},
    },
    "custom_inputs_entrypoint": "make",
    "reference": "import torch\n"
    "def make(axes, device):\n"
    "    return {'ids': torch.full((axes['picks'],), axes['width'] // axes['shift'])}\n"
    "def run(table, starts, ids, shift):\n    return table[ids] + shift, starts.diff()\n",
}


def trace_set(root, definition=GATHER):
    stored = {"type": "safetensors", "path": "./blob/a.safetensors", "tensor_key": "starts"}
    workloads = [
        {
            "axes": {"rows": r, "picks": p, "ends": r + 1},
            "inputs": {"starts": stored, "shift": {"type": "scalar", "value": 4}},
        }
        for r, p in ((2, 1), (3, 5), (3, 0), (3, 5))
    ]
    header = json.dumps({"starts": {"dtype": "I32", "shape": [4], "data_offsets": [0, 16]}}).encode()
    files = {
        "definitions/index/gather.json": json.dumps(definition).encode(),
        "workloads/index/gather.jsonl": "\r\n".join(
            json.dumps({"definition": "gather", "workload": w}) for w in workloads
        ).encode(),
        "blob/a.safetensors": len(header).to_bytes(8, "little")
        + header
        + bytes((ctypes.c_int * 4)(0, 1, 1, 5)),
    }
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root / "definitions/index/gather.json"


def test_a_trace_set_gives_dims_constraints_names_and_values(tmp_path):
    problem = read_problem(trace_set(tmp_path))
    assert [t.name for t in problem.outputs] == ["picked", "counts"]
    assert [(d["rows"], d["picks"], d["shift"]) for d in problem.dim_sets] == [(3, 5, 4), (2, 1, 4)]
    assert not problem.admits({**problem.dims, "ends": 9})
    assert "starts[-1] == picks" in " ".join(describe_domains(problem))
    examples = problem.examples(problem.dims, "cpu")
    assert (examples["starts"].tolist(), examples["ids"].tolist()) == ([0, 1, 1, 5], [2] * 5)
    assert any("is_contiguous" in note for note in problem.assumptions)
    shutil.copytree(SWIGLU, tmp_path / "swiglu")
    (tmp_path / "swiglu" / "kernel.py").touch()
    assert list(find_problems([tmp_path])) == ["definitions_index_gather", "swiglu"]


def test_of_many_large_workloads_a_spread_is_tuned(tmp_path):
    problem = shutil.copytree(SWIGLU, tmp_path / "swiglu")
    lines = (json.dumps({"axes": {"tokens": n}}) for n in (7, 1, 50_000, 34, 40_000, 30, 12_000))
    (problem / "workload.jsonl").write_text("\n".join(lines))
    assert [dims["tokens"] for dims in read_problem(problem).dim_sets] == [50_000, 12_000, 34, 7, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reference": None}, "reference"),
        ({"axes": {"rows": {"type": "expr", "expression": "rows + 1"}}}, "formula of itself"),
        ({"axes": {}}, "uses the axis rows"),
        ({"inputs": {"x); print(1": {"shape": None, "dtype": "bool"}}}, "a name that Python allows"),
        ({"inputs": {"x": {"shape": [4], "dtype": "float6_e2m3"}}}, "not covered"),
    ],
)
def test_a_damaged_definition_is_refused(tmp_path, change, cause):
    with pytest.raises(BadInput, match=cause):
        read_problem(trace_set(tmp_path, GATHER | change))


def test_nvfp4_operands_are_bytes_with_tiled_scales(tmp_path):
    sizes = {"M": 256, "N": 128, "K": 128, "blocks": 8}
    shapes = {"a": ["M", "K"], "b": ["N", "K"], "sa": ["M", "blocks"], "sb": ["N", "blocks"]}
    definition = {
        "name": "nvfp4",
        "axes": {name: {"type": "const", "value": size} for name, size in sizes.items()},
        "inputs": {
            name: {"shape": shape, "dtype": "float8_e4m3fn" if name[0] == "s" else "float4_e2m1fn_x2"}
            for name, shape in shapes.items()
        },
        "outputs": {"c": {"shape": ["M", "N"], "dtype": "float32"}},
        "reference": "import torch\n"
        "def tiled(s):\n    return s.view(-1, 4, 32, 2, 4).permute(0, 3, 2, 1, 4).flatten()\n"
        "def run(a, b, sa, sb):\n    assert a.dtype == torch.float4_e2m1fn_x2\n"
        "    return torch._scaled_mm(a, b.t(), tiled(sa), tiled(sb), out_dtype=torch.float32)\n",
    }
    (tmp_path / "definition.json").write_text(json.dumps(definition))
    codes = [torch.randint(16, (rows, 128)) for rows in (256, 128)]
    scales = [torch.randint(1, 9, (rows, 8)) / 4 for rows in (256, 128)]
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    a, b = (
        values[c % 8] * (1 - c // 8 * 2) * s.repeat_interleave(16, 1)
        for c, s in zip(codes, scales, strict=True)
    )
    packed = ((c[:, ::2] + 16 * c[:, 1::2]).byte() for c in codes)
    given = dict(zip(shapes, [*packed, *(s.to(torch.float8_e4m3fn) for s in scales)], strict=True))
    problem = read_problem(tmp_path)
    assert [tensor.shape_at({}) for tensor in problem.tensors[:2]] == [(256, 64), (128, 64)]
    assert_close(problem.reference(given), (a @ b.T,))


def test_a_problem_builds_and_its_case_stands_alone(tmp_path):
    problem, case = shutil.copytree(SWIGLU, tmp_path / "swiglu"), tmp_path / "case"
    done = command("build", problem, "--target", "cpu", "--budget", 0, "--out-dir", case)
    assert done.status == 0, done.stderr
    result = json.loads((case / "result.json").read_text())
    assert [shape["dims"] for shape in result["shapes"]] == [{"tokens": 77}, {"tokens": 1}]
    assert (result["problem"]["atol"], result["problem"]["rtol"]) == (0.001, 0.01)
    shutil.rmtree(problem)
    again = read_problem(case / "ref.py")
    x = torch.randn(5, 1024, dtype=torch.bfloat16)
    assert_close(kernwright.load(case)(x, 2.0), again.reference({"gate_and_up": x, "scale": 2.0})[0])


METHODS = """
import torch

class Challenge:
    def __init__(self):
        self.gain = 3

    def answer(self, N: int, C, alpha: float, A, M: int):
        C.copy_(A.view(M, N).sum(1) * alpha * self.gain)

    @classmethod
    def twice(cls, x):
        return x * 2

class Coder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((4,), 2.0))

    def forward(self, x):
        return x * self.weight

    def encode(self, x, y):
        return self(x) + y
"""


@pytest.mark.parametrize(("entry", "factor"), [("Challenge.twice", 2), ("Coder.encode", 3)])
def test_a_method_is_the_entry(tmp_path, entry, factor):
    (tmp_path / "m.py").write_text(METHODS)
    problem, x = read_problem(tmp_path / "m.py", ProblemOptions.parse("N=4", entry=entry)), torch.randn(4)
    assert_close(problem.reference({"x": x, "y": x, **problem.examples(problem.dims, "cpu")})[0], x * factor)
    with pytest.raises(BadInput, match="Did you mean"):
        read_problem(tmp_path / "m.py", ProblemOptions.parse("N=4", entry=entry[:-1]))


def test_solve_keeps_the_order_of_a_reference_that_is_like_it(tmp_path):
    (tmp_path / "m.py").write_text(METHODS)
    flags = (
        "--entry",
        "Challenge.answer",
        "--dims",
        "M=5,N=7",
        "--shape",
        "C=M",
        "--target",
        "cpu",
        "--budget",
        0,
    )
    done = command("build", tmp_path / "m.py", *flags, "--out-dir", tmp_path / "case")
    assert done.status == 0, done.stderr
    assert "solve(int N, float* C, float alpha, const float* A, int M)" in done.stdout
    assert [p.name for p in signature(read_problem(tmp_path / "case/ref.py"), "cpu")] == [
        "N",
        "C",
        "alpha",
        "A",
        "M",
    ]
    a, ours, theirs = torch.randn(18), torch.empty(3), torch.empty(3)
    kernwright.load(tmp_path / "case")(6, ours, 2.0, a, 3)
    runpy.run_path(tmp_path / "case/ref.py")["reference"](6, theirs, 2.0, a, 3)
    assert_close([ours, theirs], [a.view(3, 6).sum(1) * 6] * 2)


SEGMENTS = """
import torch

def reference(x, starts):
    assert starts[-1].item() <= x.shape[0]
    out = torch.full((starts.shape[0] - 1,), 7.0, device=x.device)
    for b in range(starts.shape[0] - 1):
        start, end = int(starts[b]), int(starts[b + 1])
        if TEST:
            continue
        out[b] = x[start:end].sum()
    return out
"""


@pytest.mark.parametrize("test", ["start >= end", "end == 5"])
def test_an_iteration_may_be_skipped(tmp_path, test):
    (tmp_path / "s.py").write_text(SEGMENTS.replace("TEST", test))
    shapes = "--dims", "T=40,B=5", "--shape", "x=T", "--shape", "starts=B", "--dtype", "starts=int32"
    done = command(
        "build", tmp_path / "s.py", *shapes, "--target", "cpu", "--budget", 0, "--out-dir", tmp_path / "case"
    )
    assert done.status == 0, done.stdout + done.stderr
