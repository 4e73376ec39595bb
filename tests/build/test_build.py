import ctypes
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from commands import kernwright as run
from torch.testing import assert_close

import kernwright
from kernwright.build.calling import harmless_autocast
from kernwright.compiler.ir import build as g
from kernwright.compiler.passes import algebra
from kernwright.problem.read import problem_from_callable
from kernwright.search import tuning
from kernwright.search.workshop import Workshop
from kernwright.targets.toolchains import gpu_compiler

EXAMPLES = Path(__file__).parents[2] / "examples"
NORM = EXAMPLES / "add_rms_norm.py"


def reference(path, name):
    namespace = {}
    exec(path.read_text(), namespace)
    return namespace[name]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Built beside a best.cpp of the user's, and then moved."""
    folder = tmp_path_factory.mktemp("build") / "case"
    folder.mkdir()
    (folder / "best.cpp").write_text("// mine\n")
    dims = "--dims", "M=64,N=256", "--dims", "M=3,N=100", "--shape", "weight=N"
    done = run("build", NORM, *dims, "--target", "cpu", "--budget", 0, "--out-dir", folder, "--json")
    assert done.status == 0, done.stderr
    return folder.rename(folder.with_name("moved")), done.json


def test_the_case_holds_both_kernels_their_verdicts_and_their_times(case):
    folder, result = case
    assert {path.name for path in folder.iterdir()} >= {
        *("ref_original.py", "ref.py", "kernel.cpp", "solve.h", "ref_analysis.json", "baseline_manifest.json")
    }
    assert (folder / "best.cpp").read_text() == "// mine\n" and result["source"] == "best_generated.cpp"
    assert json.loads((folder / "result.json").read_text()) == result
    assert result["correctness"]["passed"] and result["baseline_correctness"]["passed"]
    assert [shape["dims"] for shape in result["shapes"]] == [{"M": 64, "N": 256}, {"M": 3, "N": 100}]
    measured = {name for name, value in result["timing_ms"].items() if value}
    assert measured == {"best", "baseline", "eager", "floor"}
    bench = json.loads((folder / "baseline_bench.json").read_text())
    assert bench["kernel"]["median_ms"] == result["timing_ms"]["baseline"]


def test_the_source_alone_builds_with_its_command_and_is_right_at_other_dims(case, tmp_path):
    folder, result = case
    shutil.copy(folder / result["source"], tmp_path)
    subprocess.run(result["build_command"], cwd=tmp_path, check=True)
    x, residual, weight = torch.randn(5, 77), torch.randn(5, 77), torch.randn(77)
    outputs = torch.empty(5, 77), torch.empty(5, 77)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, residual, weight, *outputs)]
    ctypes.CDLL(str(tmp_path / result["library"])).solve(*pointers, ctypes.c_float(0.1), 5, 77)
    assert_close(outputs, reference(NORM, "add_rms_norm")(x, residual, weight, 0.1))


def test_a_loaded_case_takes_the_references_arguments(case):
    fast, eager = kernwright.load(case[0]), reference(NORM, "add_rms_norm")
    x, residual, weight = torch.randn(33, 9).T, torch.randn(9, 33), torch.randn(33)
    assert_close(fast(x, residual, weight), eager(x, residual, weight))
    assert_close(fast(x, x, eps=0.5, weight=weight), eager(x, x, weight, 0.5))
    for arguments, message in [
        ((x, residual, weight[1:]), r"weight has the shape \[32\]"),
        ((x.double(), residual, weight), "needs x: a torch.float32 tensor"),
        ((x, residual), "needs weight"),
        ((x[:0], residual[:0], weight), "M is 0"),
    ]:
        with pytest.raises(kernwright.Error, match=message):
            fast(*arguments)


def test_loading_says_what_is_unchecked_or_damaged(case, tmp_path):
    folder, result = Path(shutil.copytree(case[0], tmp_path / "copy")), case[1]
    with (folder / result["source"]).open("a") as source:
        source.write("// edited\n")
    with pytest.warns(UserWarning, match="edited after it was checked"):
        kernwright.load(folder)
    for change, message in [
        ({"correctness": {"checked": True, "passed": False}}, "failed its check"),
        ({"call": None}, "damaged"),
        ({"format": 99}, "newer Kernwright"),
    ]:
        (folder / "result.json").write_text(json.dumps(result | change))
        with pytest.raises(kernwright.Error, match=message):
            kernwright.load(folder)
    with pytest.raises(kernwright.Error, match=r"holds no result\.json"):
        kernwright.load(tmp_path)


def test_a_module_with_a_slow_baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuning, "_LONGEST_BASELINE_SECONDS", 0)
    ref = EXAMPLES / "group_norm_module.py"
    done = run("build", ref, "--dims", "batch=2,channels=32,side=4", "--target", "cpu", "--budget", 0)
    assert done.status == 0, done.stderr
    assert "checked at reduced dims and not timed" in done.stdout and "(baseline)" not in done.stdout
    assert "PASSED  best.cpp" in done.stdout and "Requires: channels == 32" in done.stdout

    module, x = reference(ref, "Model")(32), torch.randn(3, 32, 5, 5)
    torch.nn.init.normal_(module.norm.weight)
    for weights in (module, module.state_dict()):
        assert_close(kernwright.load("cases/group_norm_module", weights)(x), module(x))
    with pytest.raises(kernwright.Error, match=r"needs its norm\.weight"):
        kernwright.load("cases/group_norm_module")


def test_a_rewrite_is_named_and_is_given_up_if_it_fails(tmp_path, monkeypatch):
    (tmp_path / "total.py").write_text("def f(a, b):\n    return (a @ b).sum(1)\n")

    def build(*flags):
        shapes = "--shape", "a=M,K", "--shape", "b=K,N", "--dims", "M=40,N=50,K=60", "--target", "cpu"
        done = run(
            "build", tmp_path / "total.py", *shapes, "--budget", 0, "--out-dir", tmp_path / "case", *flags
        )
        assert done.status == 0 and "PASSED  best.cpp" in done.stdout, done.stderr
        return done.stdout, json.loads((tmp_path / "case" / "result.json").read_text())

    text, result = build()
    assert "Rewritten: A sum is taken before the matrix product at total.py:2" in text
    assert len(result["rewrites"]) == 1 and "run_matmul" not in result["schedule"]
    assert build("--no-rewrites")[1]["rewrites"] == []

    monkeypatch.setattr(
        algebra._Sum, "plain", lambda *arguments, real=algebra._Sum.plain: g.neg(real(*arguments))
    )
    text, result = build()
    assert "With rewrites the kernel failed its check" in text
    assert result["rewrites"] == [] and "run_matmul" in result["schedule"]


def test_without_the_gpu_it_says_that_nothing_ran_on_one(tmp_path):
    flags = "--dims", "N=300", "--target", "hip", "--arch", "gfx936", "--out-dir", tmp_path
    done = run("build", EXAMPLES / "adam_step.py", *flags)
    assert done.status == 0, done.stderr
    assert "Nothing ran on a GPU" in done.stdout and "trials in an emulator" in done.stdout
    result = json.loads((tmp_path / "result.json").read_text())
    assert not any(result["timing_ms"].values()) and result["search"] is None
    with pytest.warns(UserWarning, match="real hardware"), pytest.raises(kernwright.Error, match="gfx936"):
        kernwright.load(tmp_path)


def test_a_reference_that_takes_gradients_is_described_for_a_gpu_that_is_absent():
    def slope(x):
        with torch.enable_grad():
            return torch.autograd.grad((x := x.detach().requires_grad_()).t().sin().sum(), x)[0]

    problem = problem_from_callable(slope, (torch.ones(2, 3),)).problem
    assert bool(harmless_autocast(problem, "cuda")) <= torch.cuda.is_available()


@pytest.mark.needs("hipcc")
def test_a_missing_device_library_is_a_missing_prerequisite(tmp_path):
    if "HIP version: 5.2" not in gpu_compiler("hipcc").version:
        pytest.skip("this hipcc may have the library")
    done = run(
        "build", EXAMPLES / "softmax.py", "--dims", "M=2,N=8", "--arch", "gfx1100", "--out-dir", tmp_path
    )
    assert done.status == 3 and "rocm-device-libs" in done.stderr and "FAILED" not in done.stdout


@pytest.mark.parametrize("dims", ["M=0,N=4", "M=4,N=0"])
def test_empty_dims_give_a_kernel(tmp_path, dims):
    flags = "--dims", dims, "--target", "cpu"
    done = run("build", EXAMPLES / "softmax.py", *flags, "--budget", 0, "--out-dir", tmp_path)
    assert done.status == 0 and "best.cpp" in done.stdout, done.stderr
    assert run("report", tmp_path).status == 0
    shape = [int(size[2:]) for size in dims.split(",")]
    assert list(kernwright.load(tmp_path)(torch.ones(shape)).shape) == shape


def test_source_that_the_emulator_cannot_run_is_not_called_checked(tmp_path, monkeypatch):
    text = Workshop.tuned_text
    assembly = '__global__ void rest() { asm volatile("s_nop 0"); }\n'
    monkeypatch.setattr(Workshop, "tuned_text", lambda *arguments: text(*arguments) + assembly)
    flags = "--dims", "N=300", "--target", "hip", "--arch", "gfx936", "--out-dir", tmp_path
    done = run("build", EXAMPLES / "adam_step.py", *flags)
    assert done.status == 0, done.stderr
    assert "NOT CHECKED  best.hip" in done.stdout and "PASSED  kernel.hip" in done.stdout


@pytest.mark.parametrize(
    ("body", "flags", "message"),
    [
        ("return x +", ["--dims", "N=8"], "ref.py:3"),
        ("return x + 1", [], "--dims"),
        ("return x if x.sum() > 0 else -x", ["--dims", "N=8"], "ref.py:3"),
        ("return x.mode()[0]", ["--dims", "M=4,N=5"], "not covered"),
        ("return x + 1", ["--dims", "M=4000000,N=4000000"], "smaller --dims"),
        ("return x + 1", ["--dims", "N=8", "--budget", "nan"], "budget"),
    ],
)
def test_bad_input_gets_a_remedy_and_leaves_no_case(tmp_path, body, flags, message):
    (tmp_path / "ref.py").write_text(f"import torch\ndef f(x):\n    {body}\n")
    done = run("build", tmp_path / "ref.py", *flags, "--target", "cpu", "--out-dir", tmp_path / "case")
    assert done.status == 2 and message in done.stderr
    assert not (tmp_path / "case").exists()
