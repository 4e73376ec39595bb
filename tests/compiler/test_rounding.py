"""One value has one rounding, wherever it is computed and however the source is built."""

import math
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from compiling import FORMS, Traced, assert_close, check_everywhere, target_for, with_knobs

from kernwright import targets
from kernwright.problem import abi

pytestmark = pytest.mark.needs("g++")

TUNED = ["cpu-tuned", "cuda-tuned"]
HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def products(a, b, c):
    chosen = torch.where(c > 0, a * c, b * c)
    return a * a - b * b, a * b + c, -(a * c) + b * c, chosen - a * c, (a * b).double() + c


def norms(a, b, c):
    return (
        F.layer_norm(a * b + c, a.shape[1:], c[0], b[0]),
        F.gelu(a, approximate="tanh").softmax(1),
        b.var(1),
    )


def arguments():
    a = torch.rand(6, 100)
    return a, torch.where(torch.rand_like(a) < 0.5, a, a / 2), torch.randn_like(a)


def built_with(kernel, folder, compiler, *flags):
    (folder / "kernel.cpp").write_text(kernel.source)
    library = folder / f"{compiler}{len(list(folder.iterdir()))}.so"
    command = [
        compiler,
        "-std=c++17",
        "-march=native",
        "-fPIC",
        "-shared",
        *flags,
        "kernel.cpp",
        "-o",
        library,
    ]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    kernel.library = targets.Library(library, abi.signature(kernel.traced.graph.problem, "cpu"))
    return kernel


def test_products_are_not_fused_into_additions():
    check_everywhere(products, *arguments(), units=0)


@pytest.mark.needs("clang++")
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_users_flags_change_no_bit(compiler, tmp_path):
    given = arguments()
    kernel = Traced(lambda *each: (*products(*each), *norms(*each)), given).kernel("cpu-tuned")
    fused = built_with(kernel, tmp_path, compiler, "-O2", "-ffp-contract=fast")(*given)
    assert_close(fused[:5], products(*given), units=0)
    assert_close(fused, built_with(kernel, tmp_path, compiler, "-O1", "-ffp-contract=off")(*given), units=0)


def test_fast_math_is_refused_with_the_remedy(tmp_path):
    kernel = Traced(lambda x: x + 1, (torch.ones(8),)).kernel("cpu-baseline")
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        built_with(kernel, tmp_path, "g++", "-Ofast")
    assert "-fno-fast-math" in refusal.value.stderr
    try:
        built_with(kernel, tmp_path, "g++", "-Ofast", "-fno-fast-math").check(torch.ones(8))
    finally:
        torch.set_flush_denormal(False)  # Loading what -Ofast has linked sets it for the whole thread.


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        pytest.param("cuda", r"fma\.rn\.f32|mul\.f32", marks=pytest.mark.needs("nvcc")),
        pytest.param("hip", r"v_(pk_)?(fma|fmac|mad|mac)\w*_f32", marks=pytest.mark.needs("hipcc")),
    ],
)
def test_a_gpu_compiler_finds_nothing_to_fuse(kind, fused, tmp_path):
    """ptxas may fuse a product that names no rounding. `control` shows that the pattern can match."""
    target = target_for(kind, {"cuda": "sm_80", "hip": "gfx90a"}[kind])
    assembly = {"cuda": ["--ptx"], "hip": ["--cuda-device-only", "-S", "-ffp-contract=fast"]}[kind]
    source = (
        Traced(lambda *each: products(*each)[1:4], arguments()).kernel(f"{kind}-tuned", target.arch).source
    )
    (tmp_path / f"kernel{target.suffix}").write_text(
        source + "__global__ void control(float* x) { x[0] = x[1] * x[2] + x[3]; }"
    )
    command = targets.build_command(target, f"kernel{target.suffix}")
    command = [*command[: command.index("-shared")], *assembly, f"kernel{target.suffix}", "-o", "kernel.s"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert len(re.findall(fused, (tmp_path / "kernel.s").read_text())) == 1


@pytest.mark.parametrize("lanes", [4, 8])
def test_a_function_of_one_value_has_the_bits_that_it_has_in_a_vector(lanes):
    functions = torch.exp, torch.tanh, torch.erf, torch.log, torch.sigmoid, torch.sin, torch.expm1

    def firsts(x):
        return [(function(x) == function(x[:, :1])).any(1) for function in functions]

    x = torch.rand(300, 40) * 3
    kernel = Traced(firsts, (x,)).kernel("cpu-tuned", choose=with_knobs(lanes=lanes, across_rows=0))
    assert all(found.all() for found in kernel(x))


@pytest.mark.parametrize("online", [0, 1])
def test_every_thread_of_a_row_has_the_same_statistics(online):
    x = torch.randn(4, 4096) * 3
    x[:, ::3] = 0.7
    traced = Traced(lambda x: (F.layer_norm(x, [4096]), x.softmax(1)), (x,))
    for result in traced.kernel("cuda-tuned", choose=with_knobs(online=online))(x):
        assert torch.equal(result[:, ::3], result[:, :1].expand(-1, 1366))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_step_function_sees_eagers_half(dtype):
    def steps(a, b):
        scale = (a * b).abs().amax(1, keepdim=True) / 127
        codes = (a * b / scale).round().clamp(-127, 127).nan_to_num().to(torch.int8)
        shifted = a * 0.3 + b
        return (
            codes,
            (a + b).nan_to_num(),
            (a + b).isfinite(),
            shifted.argmax(1),
            shifted.floor(),
            shifted > a,
        )

    a, b = (torch.randn(8, 200) * 9).to(dtype), (torch.randn(8, 200) * 9).to(dtype)
    a[1, 3] = b[1, 3] = torch.finfo(dtype).max * 0.7
    check_everywhere(steps, a, b, forms=["cpu-baseline", *TUNED], units=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_that_is_stored_and_used_again_is_one_number(dtype):
    def residual(x, r, cache):
        stream, key = x * 0.3 + r, x * r
        cache[1:] = key
        return stream, stream.float() * 3, key.float() + 1

    x, r = torch.randn(2, 4, 64).to(dtype)
    check_everywhere(residual, x, r, torch.zeros(5, 64, dtype=dtype), forms=TUNED, units=0)


@pytest.mark.parametrize("form", ["cpu-baseline", *TUNED])
def test_a_bias_is_added_before_a_half_is_rounded(form):
    def layers(x, w, b):
        return F.linear(x, w, b), F.conv1d(x.T, w[:, :, None].expand(-1, -1, 3), b)

    # Small whole numbers, whose sums are exact in any order and too long for a half.
    x, w = torch.randint(-30, 30, (2, 24, 40)).bfloat16()
    given = x, w, torch.randint(-30, 30, [24]).bfloat16()
    wanted = [each.bfloat16() for each in layers(*(tensor.double() for tensor in given))]
    assert_close(Traced(layers, given).kernel(form)(*given), wanted, units=0)


def test_an_operator_rounds_all_of_its_steps_or_none():
    def losses(x, y):
        return F.huber_loss(x * 1, y, reduction="none", delta=0.7), y.logit()

    given = (torch.randn(4096) * 50).bfloat16(), (torch.rand(4096) * 0.9 + 0.05).bfloat16()
    for ours, eagers in zip(Traced(losses, given).kernel("cpu-tuned")(*given), losses(*given), strict=True):
        assert (ours != eagers).float().mean() < 1e-3


def with_eagers_roundings(x, y, scalar, single, whole):
    """Each is rounded somewhere inside eager's operator, or has an operand that is."""
    share = y.abs() / 9 + 0.01
    values = [
        *(100.3 - x, x + scalar, x - single, single * x, x * single, x * 0.3, x + whole, x / whole),
        *(torch.add(x, y, alpha=0.3), torch.rsub(x, y, alpha=0.3), x**3, x**-2, share**1.7, 1.3**x),
        *(x // y, torch.div(x, y, rounding_mode="trunc"), F.mse_loss(x, y, reduction="none")),
        *(x.logsumexp(1), F.binary_cross_entropy_with_logits(x, share, reduction="none")),
        *(x.log_softmax(1), share.logit(), torch.xlogy(x, share), F.softshrink(x, 0.3)),
        F.smooth_l1_loss(x, y, reduction="none", beta=0.7),
        F.huber_loss(x, y, reduction="none", delta=0.7),
    ]
    return [value.nan_to_num() for value in values]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_function_sees_the_roundings_inside_eagers_operators(kind, dtype):
    x, y = torch.randn(2, 64, 128).to(dtype)
    given = x * 2, y, 0.3, torch.tensor(0.3), torch.randint(1, 5000, x.shape)
    results = Traced(with_eagers_roundings, given, kind).kernel(f"{kind}-baseline")(*given)
    wanted = with_eagers_roundings(*(each.to(kind) if torch.is_tensor(each) else each for each in given))
    shares = [(a != b.cpu()).float().mean().item() for a, b in zip(results, wanted, strict=True)]
    # A library's exp or pow may differ in its last fp32 bit. A GPU's rules for the last six are not followed.
    assert not {n: share for n, share in enumerate(shares[: None if kind == "cpu" else -6]) if share > 1e-3}


def test_a_gpu_divides_halves_in_fp32():
    x, y = torch.randn(2, 4096).bfloat16()
    kernel = Traced(lambda x, y: x * 64 // y, (x, y), "cuda").kernel("cuda-baseline")
    assert torch.equal(kernel(x, y), (x.float() * 64 // y.float()).bfloat16())


def test_a_gpu_keeps_a_python_scalar_in_fp32():
    x = torch.randn(64).bfloat16() * 20
    kernel = Traced(lambda x: (100.3 - x).floor(), (x,), "cuda").kernel("cuda-baseline")
    assert torch.equal(kernel(x), (100.3 - x.float()).bfloat16().floor())


def test_a_difference_at_a_pole_is_finite_where_eagers_is():
    def poles(x, y):
        return (
            (1 - x.sigmoid()).log(),
            (-(x * 0.9).sigmoid()).log1p(),
            y / (2 * (x.tanh() - 1)),
            (y - x * x).float().sqrt(),
            (x * x / y).acos(),
        )

    x = (torch.randn(400) * 6).bfloat16()
    for got, wanted in zip(
        Traced(poles, (x, x * x)).kernel("cpu-tuned")(x, x * x), poles(x, x * x), strict=True
    ):
        assert torch.equal(got.isfinite(), wanted.isfinite())


def test_other_halves_stay_unrounded():
    a, b = torch.full([40], 300.0).half(), torch.full([40], 1000.0).half()
    assert Traced(lambda a, b: a * b / b, (a, b)).kernel("cpu-tuned")(a, b).tolist() == [300] * 40


@pytest.mark.parametrize("form", ["hip-tuned", pytest.param("cuda-tuned", marks=pytest.mark.gpu)])
def test_the_approximate_exponential_keeps_subnormals(form):
    def tiny(x):
        return F.silu(x), x.exp() * 2.0**20

    x = torch.linspace(-88.5, -86, 64).bfloat16()
    kernel = Traced(tiny, (x,)).kernel(form)
    assert "kw::fast_exp(" in kernel.source and "kw::fast_logistic(" in kernel.source
    torch.testing.assert_close(kernel(x), tiny(x.double()), rtol=2**-7, atol=0, check_dtype=False)


@pytest.mark.parametrize("form", FORMS)
def test_python_computes_with_doubles(form):
    def decay(x, beta, scale):
        return x * (1 - beta) * scale, x.double() * beta

    x = torch.randn(40)
    kernel = Traced(decay, (x, 0.99999, 0.1)).kernel(form)
    assert_close(kernel(x, 0.99999, 0.1), decay(x, 0.99999, 0.1), units=0)
    assert re.search(r"void solve\(.*float beta, float scale", kernel.source)
    assert re.search(r"int solve_ex_double\(.*double beta, float scale", kernel.source)
    given = torch.tensor(0.9).item()
    assert_close(kernel(x, given, 0.1), decay(x, given, 0.1), units=0)


def test_a_scalar_that_only_meets_floats_needs_no_other_entry_point():
    source = Traced(lambda x, a: x * a, (torch.ones(8), 0.1)).kernel("cpu-tuned").source
    assert "solve_ex_double" not in source and "double a" not in source


@pytest.mark.parametrize("form", ["cpu-baseline", *TUNED])
def test_deviations_of_tiny_and_huge_values(form):
    traced = Traced(lambda x: (x.std(1), x.std(), x.var(1)), (torch.ones(3, 500),))
    kernel = traced.kernel(form)
    for x in (torch.randn(3, 500) * scale for scale in (1e-25, 3e18, 1e30)):
        for got, wanted in zip(kernel(x), traced.function(x), strict=True):
            torch.testing.assert_close(got, wanted, rtol=1e-5, atol=0)
    x = torch.randn(3, 500).sign() * 2e38
    torch.testing.assert_close(kernel(x)[0], x.std(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_by_a_factor_that_keeps_or_doubles_a_side(mode):
    def resize(x):
        return [F.interpolate(x, scale_factor=factors, mode=mode) for factors in ((1.2, 2.5), (2.2, 1.1))]

    check_everywhere(resize, torch.randn(1, 2, 4, 6), forms=["cpu-baseline"], units=64)


@pytest.mark.parametrize("form", TUNED)
@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.sampled
def test_a_rewrite_keeps_finite_values_finite(form, special):
    def layers(x, w):
        strided = F.conv2d(x, w, stride=3, padding=1)
        return F.conv2d(x, w, padding=1), strided.mean((2, 3)), (x.flatten(2).mT @ w.flatten(1).T[:32]).sum(2)

    x, w = torch.randn(2, 32, 15, 33), torch.randn(32, 32, 3, 3)
    kernel = Traced(layers, (x, w)).kernel(form, rewrites=True, choose=transformed)
    assert "Fast transforms" in kernel.source and "A sum is taken before" in kernel.source
    x[0, 3, 4, 7], x[0, 9, 0, 0], x[1, 2, 14, 32] = special, -special, special
    for got, wanted in zip(kernel(x, w), layers(x, w), strict=True):
        assert torch.equal(got.isfinite(), wanted.isfinite()) and wanted.isfinite().any()


def test_a_sum_that_is_taken_first_does_not_overflow():
    def pooled(x, w):
        return (x @ w).sum(0)

    x, w = torch.rand(512, 64) * 1e37, torch.randn(64, 48) * 1e-6
    kernel = Traced(pooled, (x, w)).kernel("cpu-tuned", rewrites=True)
    assert "A sum is taken before" in kernel.source and pooled(x, w).isfinite().all()
    kernel.check(x, w, units=64)


def transformed(plan):
    schedule = plan.default_schedule()
    for step in plan.program.steps:
        node = getattr(step, "node", None)
        if (
            getattr(node, "stride", None) == (1, 1)
            and node.inputs[1].shape[-1] == 3 == node.inputs[1].shape[-2]
        ):
            schedule = schedule.with_settings(step.name, schedule.of(step.name).changed(transforms=1))
    return schedule
