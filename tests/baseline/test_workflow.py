"""From inspection to benchmark with the scripts that the skills ship, HIP being emulated."""

import importlib.util
import json
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from baseline.kernel_files import (
    TILELANG,
    TILELANG_KERNEL,
    TRITON,
    TRITON_AUTOTUNED,
    TRITON_KERNEL,
    TRITON_LAUNCHER,
)
from commands import kernwright
from compiling import IN_A_CAMPAIGN
from references import write_reference

import kernwright as package

SKILLS = Path(package.__file__).with_name("skills")
FLAT, MATRIX, PRODUCT = {"N": 1000}, {"M": 12, "N": 40}, {"M": 9, "N": 20, "K": 14}

# Each with its dims, its family and its solve.
CASES = {
    "elementwise": (
        "def reference(x, z, out, N):\n    out.copy_(x + z)",
        FLAT,
        "elementwise",
        "const float* x, const float* z, float* out, int N",
    ),
    "matmul": (
        "def reference(A, B, C, M, N, K):\n"
        "    C[: M * N] = (A[: M * K].view(M, K) @ B[: K * N].view(K, N)).flatten()",
        PRODUCT,
        "matmul",
        "const float* A, const float* B, float* C, int M, int N, int K",
    ),
    "relu of a product": (
        "def torch_ref(a, b):\n    return torch.relu(a @ b)",
        PRODUCT,
        "matmul",
        "const float* a, const float* b, float* out, int M, int N, int K",
    ),
    "softmax": (
        "def golden(x):\n    return torch.softmax(x, dim=-1)",
        MATRIX,
        "reduction",
        "const float* x, float* out, int M, int N",
    ),
    "layer norm": (
        "def forward(x, gamma, beta):\n    return F.layer_norm(x, x.shape[-1:], gamma, beta)",
        MATRIX,
        "reduction",
        "const float* x, const float* gamma, const float* beta, float* out, int M, int N",
    ),
    "triton": (TRITON, FLAT, "elementwise", "const float* x, const float* y, float* out, int N"),
    "tilelang": (
        TILELANG,
        PRODUCT,
        "matmul",
        "const float* A, const float* B, float* out, int M, int N, int K",
    ),
    "temporary, scalar, maximum and reserved names": (
        "def reference(float, blockIdx, alpha):\n    t = alpha * float\n"
        "    return torch.maximum(t, blockIdx) - t",
        FLAT,
        "elementwise",
        "const float* float_, const float* blockIdx_, float* out, float alpha, int N",
    ),
    "slice assignment": (
        "def reference(x, out, N):\n    out[1:N] = x[: N - 1]\n    out[0] = 7",
        FLAT,
        "elementwise",
        "const float* x, float* out, int N",
    ),
    "module": (
        "class Net(nn.Module):\n    def __init__(self, N):\n        super().__init__()\n"
        "        self.norm = nn.LayerNorm(N)\n    def forward(self, x):\n        return self.norm(x).tanh()",
        MATRIX,
        "reduction",
        "const float* x, const float* norm_weight, const float* norm_bias, float* out, int M, int N",
    ),
}


@pytest.fixture
def script(monkeypatch):
    def run(name, *arguments):
        (path,) = SKILLS.glob(f"hygon-hip-*/scripts/{name}")
        monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
        with pytest.raises(SystemExit) as finished:
            runpy.run_path(str(path), run_name="__main__")
        return finished.value.code

    return run


def load(path):
    return json.loads(path.read_text())


def generate(ref, case, dims, *flags):
    """On the CPU, where only the case's files matter."""
    assert (
        kernwright("inspect", "--ref", ref, "--dims", dims, "--out", case / "ref_analysis.json").status == 0
    )
    finished = kernwright(
        "baseline", "--analysis", case / "ref_analysis.json", "--target", "cpu", "--json", *flags
    )
    assert finished.status == 0, finished.stderr
    return finished.json


def follow(manifest, command):
    return kernwright(*shlex.split(manifest[command])[1:], "--json")


@pytest.mark.needs("hipcc", "g++")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=IN_A_CAMPAIGN) if name in ("matmul", "layer norm") else name for name in CASES],
)
@pytest.mark.sampled
def test_from_inspection_to_benchmark(tmp_path, script, name):
    source, dims, kind, parameters = CASES[name]
    ref, case, shape = write_reference(tmp_path, source), tmp_path / "my case", json.dumps(dims)
    assert script("inspect_ref.py", "--ref", ref, "--dims", shape, "--out", case / "ref_analysis.json") == 0
    assert (
        script(
            "generate_baseline.py",
            "--analysis",
            case / "ref_analysis.json",
            "--out-dir",
            case,
            "--op",
            "auto",
        )
        == 0
    )
    manifest = load(case / "baseline_manifest.json")
    assert (manifest["status"], manifest["op_kind"]) == ("generated", kind)
    assert f'extern "C" void solve({parameters})' in (case / "kernel.hip").read_text()
    assert (case / "ref_original.py").read_bytes() == ref.read_bytes()

    files = [case / "kernel.hip", "--ref", case / "ref.py"]
    assert (
        script("preflight.py", "--baseline", *files, "--dims", shape, "--out", case / "preflight.json") == 0
    )
    report = load(case / "preflight.json")
    assert (report["ok"], report["warnings"], report["compiled_by"]) == (True, [], "compiler")
    assert report["ref"]["params"] == [parameter["name"] for parameter in report["baseline"]["signature"]]

    sizes = ["--ptr-size", manifest["ptr_size_hint"], *(f"--{dim}={size}" for dim, size in dims.items())]
    timing = ["--warmup", 2, "--repeat", 5, "--json-out", case / "baseline_bench.json"]
    assert script("benchmark.py", *files, *timing, *sizes) == 0
    assert load(case / "baseline_bench.json")["correctness"]["passed"]


def test_a_case_moves_and_keeps_the_users_files(tmp_path, monkeypatch):
    ref = write_reference(tmp_path / "case", "def reference(x): return x.exp()", "ref.py")
    text = ref.read_text()
    generate(ref, ref.parent, "N=100")
    monkeypatch.chdir(ref.parent.rename(tmp_path / "moved"))
    Path("kernel.cpp").write_text("// mine")
    manifest = kernwright(
        "baseline", "--analysis", "ref_analysis.json", "--target", "cpu", "--output-name", "y", "--json"
    ).json
    assert (Path("ref.py").read_text(), Path("kernel.cpp").read_text()) == (text, "// mine")
    assert (manifest["kernel"], manifest["ref"]) == ("kernel_generated.cpp", "ref_generated.py")
    assert manifest["signature"][1]["name"] == "y"
    assert follow(manifest, "preflight_command").json["ok"]
    assert follow(manifest, "benchmark_command").json["correctness"]["passed"]


def test_a_wrong_op_changes_nothing(tmp_path):
    ref = write_reference(tmp_path, "def reference(x): return x.softmax(-1)")
    generate(ref, tmp_path / "a", "M=2,N=3")
    manifest = generate(ref, tmp_path / "b", "M=2,N=3", "--op", "elementwise")
    assert (tmp_path / "a" / "kernel.cpp").read_text() == (tmp_path / "b" / "kernel.cpp").read_text()
    assert (manifest["op_kind"], "--op elementwise" in manifest["assumptions"][-1]) == ("reduction", True)


@pytest.mark.parametrize(
    ("source", "flags", "words", "solution"),
    [
        ("def f(x, y): return 2 * x + y", ["--op", "unknown"], "by hand", "2 * x[i] + y[i]"),
        ("def f(x, y): return torch.from_numpy(x.numpy() - y.numpy())", [], "outside PyTorch", "x[i] - y[i]"),
        ("def f(x, y): return x + y if x.isfinite().any() else y + x", [], "op.py:4", "x[i] + y[i]"),
        (
            TRITON_LAUNCHER.replace("    return out", "    return out if x.isfinite().any() else +out"),
            [],
            "steer the launcher",
            "2 * x[i] + y[i]",
        ),
    ],
    ids=["asked for", "numpy", "control flow", "triton launcher"],
)
@pytest.mark.sampled
def test_a_skeleton_fails_until_it_is_written(tmp_path, monkeypatch, source, flags, words, solution):
    if "triton" in source and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    monkeypatch.chdir(tmp_path)
    manifest = generate(write_reference(tmp_path, source), tmp_path, "N=300", *flags)
    assert manifest["status"] == "needs_manual_kernel"
    assert words in manifest["unsupported_assumptions"][0]
    assert "skeleton" in follow(manifest, "preflight_command").json["warnings"][0]
    failed = follow(manifest, "benchmark_command")
    assert (failed.status, failed.json["correctness"]["passed"]) == (1, False)

    declaration = Path("kernel.cpp").read_text().partition("std::fputs")[0]
    Path("kernel.cpp").write_text(f"{declaration} for (int i = 0; i < N; ++i) out[i] = {solution}; }}")
    passed = follow(manifest, "benchmark_command")
    assert passed.status == 0, passed.stdout


@pytest.mark.parametrize(
    ("source", "dims", "names"),
    [(TILELANG_KERNEL, "M=4,N=4,K=4", "A B C M N K"), (TRITON_KERNEL, "n=8", "x_ptr y_ptr out_ptr n")],
    ids=["tilelang", "triton"],
)
def test_kernels_alone_leave_the_reference_to_be_written(tmp_path, monkeypatch, source, dims, names):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tilelang", None)  # as where that extra is not installed
    manifest = generate(write_reference(tmp_path, source), tmp_path, dims)
    assert manifest["status"] == "needs_reference"
    assert [parameter["name"] for parameter in manifest["signature"]] == names.split()
    assert [parameter["is_const"] for parameter in manifest["signature"][:3]] == [True, True, False]
    failed = follow(manifest, "benchmark_command")
    assert (failed.status, "write the reference" in failed.stdout) == (2, True)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_the_adapter_runs_a_launcher_in_the_interpreter(tmp_path):
    generate(write_reference(tmp_path, TRITON_AUTOTUNED), tmp_path, "M=3,N=5")
    adapter = runpy.run_path(str(tmp_path / "ref.py"))
    out = torch.zeros(2)
    adapter["reference"](x=torch.arange(6.0), out=out, M=2, N=3)
    assert (out.tolist(), adapter["output_extents"](M=2, N=3)) == ([6, 24], {"out": 2})


ROW_SUMS = """
#include <hip/hip_runtime.h>
__global__ void row_sums(const float* x, float* out, int N) {
  float sum = 0;
  for (int n = threadIdx.x; n < N; n += warpSize) sum += x[blockIdx.x * N + n];
  for (int step = FIRST_STEP; step; step /= 2) sum += __shfl_down(sum, step);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}
extern "C" void solve(const float* x, float* out, int M, int N) { row_sums<<<M, 64>>>(x, out, N); }
"""


@pytest.mark.parametrize(("first_step", "status"), [("16", 1), ("warpSize / 2", 0)])
def test_a_kernel_that_assumes_32_lanes_fails_at_64(tmp_path, script, capsys, first_step, status):
    (tmp_path / "kernel.hip").write_text(ROW_SUMS.replace("FIRST_STEP", first_step))
    ref = write_reference(tmp_path, "def reference(x, out, M, N): out[:M] = x[: M * N].view(M, N).sum(1)")
    arguments = [tmp_path / "kernel.hip", "--ref", ref, "--ptr-size", 400, "--M=4", "--N=100", "--json"]
    assert script("benchmark.py", *arguments) == status
    failure = json.loads(capsys.readouterr().out)["correctness"]["failure"]
    assert failure is None or (failure["code"], failure["mismatch"]["index"]) == ("mismatch", [0])


def test_gaps_and_wrong_files_are_bad_input(tmp_path):
    ref, analysis = write_reference(tmp_path, "def reference(x): return -x"), tmp_path / "a.json"
    kernwright("inspect", "--ref", ref, "--dims", "B=2,S=3,H=4", "--out", analysis)
    (tmp_path / "b.json").write_text('{"N": 4}')
    for path, words in [
        (analysis, "--shape x=B,S,H"),
        (tmp_path / "b.json", "ref_file: Field required"),
        (ref, "not valid JSON"),
    ]:
        finished = kernwright("baseline", "--analysis", path, "--target", "hip")
        assert (finished.status, words in finished.stderr) == (2, True)
    assert not list(tmp_path.glob("kernel*"))
