import importlib.util
import inspect
import shutil
from pathlib import Path

import pytest
import torch
from commands import kernwright
from references import write_reference

import kernwright as package
from kernwright import targets
from kernwright.compiler.from_triton import translate
from kernwright.errors import BadInput, Unsupported
from kernwright.judge import Judge
from kernwright.problem.read import ProblemOptions, read_problem

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

KERNELS = Path(__file__).with_name("kernels")
INT_MAX = 2**31 - 1

# Each with its options, its family and its constraints.
TUTORIALS = {
    "vector_add": ({"dims": "N=1000"}, "elementwise", set()),
    "softmax": ({"dims": "M=7,N=100"}, "reduction", {"N >= 65", "N <= 128"}),
    "matmul": ({"dims": "M=70,N=65,K=40", "dtype": ["fp16"]}, "matmul", set()),
    "layer_norm": (
        {"dims": "M=3,N=200", "shape": ["weight=N", "bias=N"]},
        "reduction",
        {"N >= 129", "N <= 256"},
    ),
    "attention": (
        {"dims": "H=2,L=70,D=16", "shape": [f"{name}=H,L,D" for name in "qkv"]},
        "matmul",
        {"D == 16"},
    ),
}
FEATURES = {
    "control_flow": {"dims": "N=300"},
    "integers": {"dims": "N=300"},
    "two_launches": {"dims": "N=20000"},
    "layer_norm": {**TUTORIALS["layer_norm"][0], "dtype": ["bf16"]},
    "descriptors": {"dims": "M=11,N=24", "shape": ["x=M,N"]},
    "block_pointers": {"dims": "M=40,N=33,K=50"},
}


def translated(name, **options):
    return translate(read_problem(KERNELS / f"{name}.py", ProblemOptions.parse(**options)))


def verdict_on(translation, folder, kind, depth="quick", edit=lambda text: text):
    target = targets.resolve(targets.TargetOptions(kind))
    path = folder / f"kernel{target.suffix}"
    path.write_text(edit(translation.source(target, targets.build_command(target, path.name))))
    with Judge(translation.problem, target) as judge:
        return judge.check(path, depth)


@pytest.mark.needs("hipcc")
@pytest.mark.parametrize("name", TUTORIALS)
@pytest.mark.sampled
def test_a_tutorial_kernel_compiles_with_hipcc_and_passes_in_the_emulator(tmp_path, name):
    options, kind, constraints = TUTORIALS[name]
    flags = [
        f"--{flag}={item}"
        for flag, value in options.items()
        for item in ([value] if flag == "dims" else value)
    ]
    analysis = tmp_path / "ref_analysis.json"
    assert kernwright("inspect", "--ref", KERNELS / f"{name}.py", *flags, "--out", analysis).status == 0
    made = kernwright("baseline", "--analysis", analysis, "--target=hip", "--json")
    manifest = made.json
    assert (manifest["status"], manifest["op_kind"]) == ("generated", kind), manifest[
        "unsupported_assumptions"
    ]
    assert set(manifest["constraints"]) == constraints
    assert any("not with its author's intent" in line for line in manifest["assumptions"])

    target = targets.resolve(targets.TargetOptions("hip"))
    targets.compile_only(tmp_path / "kernel.hip", target)
    with Judge(read_problem(tmp_path / "ref.py", ProblemOptions()), target) as judge:
        verdict = judge.check(tmp_path / "kernel.hip", "quick")
    assert verdict.passed, verdict.failure


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.sampled
def test_the_language_on_a_cpu_and_a_gpu(tmp_path, name):
    import triton.language as tl

    if name == "block_pointers" and "NotImplementedError" in inspect.getsource(
        getattr(tl, "make_block_ptr", None) or inspect
    ):
        pytest.skip("this Triton has no block pointers")
    translation = translated(name, **FEATURES[name])
    for kind in ("cpu", "cuda"):
        verdict = verdict_on(translation, tmp_path, kind)
        assert verdict.passed, (kind, verdict.failure)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*TUTORIALS, "control_flow", "integers", "two_launches", "descriptors"])
def test_on_a_device(tmp_path, name):
    options = TUTORIALS[name][0] if name in TUTORIALS else FEATURES[name]
    verdict = verdict_on(translated(name, **options), tmp_path, "cuda", "full")
    assert (verdict.passed, verdict.executed_on) == (True, "native"), verdict.failure


def test_halves_may_round_to_either_side_of_the_interpreters_but_no_further(tmp_path):
    def a_little_larger(text):
        return text.replace("float(running)", "float(running * 0.997)")

    translation = translated("softmax", dims="M=128,N=1000", dtype=["fp16"])
    assert verdict_on(translation, tmp_path, "cpu").passed
    assert verdict_on(translation, tmp_path, "cpu", edit=a_little_larger).failure.code == "mismatch"


def test_build_gives_a_case_that_loads(tmp_path):
    shutil.copy(KERNELS / "softmax.py", tmp_path)
    built = kernwright(
        "build", tmp_path / "softmax.py", "--dims=M=4,N=50", "--target=cpu", "--out-dir", tmp_path / "case"
    )
    assert built.status == 0, built.stdout + built.stderr
    assert "PASSED  best.cpp" in built.stdout and "Requires: N <= 64" in built.stdout
    x = torch.randn(11, 33, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(package.load(tmp_path / "case")(x), x.softmax(1))


def test_what_the_launcher_decides_becomes_a_constraint():
    problem = translated("two_launches", dims="N=20000").problem
    admitted = [size for size in (4, 6, 16384, 16388, 32768, 10**6) if problem.admits({"N": size})]
    assert admitted == [4, 16388, 10**6]
    assert not problem.scalars[0].pinned
    with pytest.raises(BadInput, match=r"(?s)assertion.*count % 4"):
        translated("two_launches", dims="N=1001")


def test_a_product_of_dims_must_fit_its_32_bits():
    problem = translated("vector_add", dims="M=3,N=5").problem
    assert problem.admits({"M": 1, "N": INT_MAX}) and not problem.admits({"M": 2**16, "N": 2**15})


def test_the_oracle_stays_within_its_tensors(tmp_path):
    source = LAUNCHER.format(statement="x = tl.load(y + at * 4)", launch="pass")
    problem = read_problem(write_reference(tmp_path, source), ProblemOptions.parse("N=16"))
    with pytest.raises(Exception, match="outside its tensors"):
        problem.reference({"x": torch.zeros(16), "N": 16})


LAUNCHER = """
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(y, z):
        at = tl.arange(0, 16)
        x = tl.load(y + at)
        {statement}
        tl.store(z + at, x)

    def run(x):
        out = torch.empty_like(x)
        {launch}
        kernel[(1,)](x, out)
        return out
"""


@pytest.mark.parametrize(
    ("statement", "launch", "words"),
    [
        ("x = tl.histogram(at, 16).to(tl.float32)", "pass", "tt.histogram"),
        ("x = x.to(tl.float8e5).to(tl.float32)", "pass", "type f8E5M2"),
        ("x = tl.load(tl.where(at < 3, y, z) + at)", "out.zero_()", "either of two tensors"),
        ("x += (y.to(tl.int64) % 2).to(tl.float32)", "pass", "tt.ptr_to_int"),
        ("x = x * len({1, 2})", "pass", "Triton does not compile kernel"),
        ("pass", "x = x * x.max().item()", "steer the launcher"),
        ("pass", "x = torch.fft.fft(x).real.contiguous()", "complex64"),
        ("pass", "x = torch.special.airy_ai(x)", "airy_ai"),
    ],
)
def test_what_is_not_covered_is_refused_by_name_with_its_line(tmp_path, statement, launch, words):
    path = write_reference(tmp_path, LAUNCHER.format(statement=statement, launch=launch))
    problem = read_problem(path, ProblemOptions.parse("N=16"))
    with pytest.raises(Unsupported, match=words) as refusal:
        translate(problem)
    line = refusal.value.line
    assert (line.number, line.text) == ((16, launch) if statement == "pass" else (11, statement))
