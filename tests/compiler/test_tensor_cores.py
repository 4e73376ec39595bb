"""Generated matmuls on tensor cores, with their neighbours. The emulator runs the twins of the atoms."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import Traced, assert_close, target_for
from tensor_cores import assert_clean_under_nvcc, choosing, generated, judged, whole

from kernwright import targets
from kernwright.compiler.ir.steps import Contraction
from kernwright.compiler.ir.tile_matmul import TileMatmul
from kernwright.compiler.lowering.plan import make_plan

pytestmark = pytest.mark.needs("g++")

COOPERATIVE = {"rows": 128, "columns": 256, "ping_pong": 0, "cluster": 2}
PING_PONG = {"rows": 128, "columns": 128, "ping_pong": 1, "cluster": 2}


def steps_of(function, *examples, **knobs):
    plan = make_plan(Traced(function, examples, "cuda").graph, target_for("cuda", "sm_90a"))
    return plan.program_for(
        choosing("wgmma", **{**COOPERATIVE, "splits": 1, "prologue": 0, **knobs})(plan)
    ).steps


def gelu_linear(x, w, b):
    return F.gelu(F.linear(x, w, b))


@pytest.fixture(scope="module", params=["wgmma", "mma"])
def fused(request):
    tile = PING_PONG if request.param == "wgmma" else {}
    return generated(gelu_linear, whole(40, 72), whole(24, 72), whole(24), on=request.param, **tile)


def test_a_linear_layer_and_its_activation_are_one_kernel(fused):
    assert fused.source.count("__global__") == 1
    assert fused.library.workspace_bytes(40, 72, 24) == 0
    # Tails on every side, more steps than stages, more tiles than blocks, and the general instance.
    for m, k, n in ((40, 72, 24), (130, 520, 72), (1160, 8, 24), (3, 13, 67), (1, 8, 8)):
        given = [torch.randn(shape).bfloat16() for shape in ((m, k), (n, k), [n])]
        assert_close(fused(*given), gelu_linear(*(each.double() for each in given)).bfloat16(), units=4)
    fused.check(whole(40, 72), whole(24, 72), whole(24), misaligned=True)


def test_the_judge_passes_it(fused, tmp_path):
    # The twins take half a minute over a full check.
    verdict = judged(
        fused, fused.source, tmp_path, "quick" if fused.target.execution == "emulator" else "full"
    )
    assert verdict.passed, verdict.failure


@pytest.mark.parametrize(
    ("pattern", "instead"),
    [
        (
            r"copies\.wait<STAGES - 2>|products\.wait<0>",
            lambda found: found[0].replace("2", "1").replace("0", "1"),
        ),
        (r"(copies\.wait<.*\n) *__syncthreads\(\);|ring\.wait\(step\);", lambda found: found[1] or ""),
    ],
)
def test_the_emulator_finds_a_missing_wait_or_barrier(fused, pattern, instead, tmp_path):
    if fused.target.execution != "emulator":
        pytest.skip("on a GPU, such a fault shows only by chance")
    text, count = re.subn(pattern, instead, fused.source)
    assert count == 1
    assert judged(fused, text, tmp_path, "quick").failure


@pytest.mark.parametrize(
    ("on", "dtype", "function", "shapes", "tile"),
    [
        ("wgmma", torch.bfloat16, lambda a, b: a @ b, [(136, 80), (80, 264)], COOPERATIVE),
        (
            "wgmma",
            torch.float16,
            lambda a, b: a.mT @ b.mT,
            [(2, 80, 200), (2, 72, 80)],
            {**PING_PONG, "rows": 192},
        ),
        (
            "mma",
            torch.bfloat16,
            lambda a, b: a @ b,
            [(136, 80), (80, 144)],
            {"rows": 128, "columns": 128, "own_rows": 8, "own_columns": 16},
        ),
        ("mma", torch.float16, lambda a, b: a.mT @ b.mT, [(2, 80, 24), (2, 136, 80)], {}),
        ("gfx942", torch.bfloat16, lambda a, b: (a @ b).relu(), [(72, 80), (80, 136)], {}),
        ("gfx90a", torch.float16, lambda a, b: (a.mT @ b.mT).amax(-1), [(2, 80, 24), (2, 75, 80)], {}),
        ("gfx906", torch.float16, lambda a, b: a @ b.T, [(72, 80), (72, 80)], {}),
        ("gfx1100", torch.float16, lambda a, b: (a @ b).argmin(1), [(40, 80), (80, 72)], {}),
    ],
)
@pytest.mark.sampled
def test_each_instruction_and_layout(on, dtype, function, shapes, tile):
    given = [whole(*shape, dtype=dtype) for shape in shapes]
    kernel = generated(function, *given, on=on, **tile)
    assert {"wgmma": "wgmma.mma", "mma": "mma.sync", "gfx942": "mfma", "gfx90a": "mfma"}.get(
        on, "fdot2"
    ) in kernel.source
    kernel.check(*given, units=0)


@pytest.mark.parametrize("on", ["wgmma", "mma"])
def test_odd_operands_are_padded_first(on):
    given = whole(67, 131), whole(131, 75)
    kernel = generated(lambda a, b: a @ b, *given, on=on)
    assert kernel.library.workspace_bytes(67, 131, 75) > 0
    kernel.check(*given, units=0)
    kernel.check(whole(5, 64), whole(64, 3), units=0, misaligned=True)


def _kept(x, w, r):
    y = x @ w
    return y, y.relu() + r


def _updates_its_operand(x, w, r):
    x.add_(x @ w)


def _halves(x, w, r):
    gate, up = (x @ w).chunk(2, -1)
    return F.silu(gate) * up


def _pairs(x, w, r):
    y = x @ w.T + r[0]
    return y[:, ::2].relu() * y[:, 1::2]


def _residual_and_its_norm(x, w, r):
    y = (x @ w).float() + r
    return y, y.square().sum(1)


def _targets(r):
    return r[:, 0].long().abs() * 9


# Each with whether the product's own result is then never stored.
NEIGHBOURS = {
    "two outputs": (_kept, True),
    "in place": (lambda x, w, r: r.add_(x @ w), True),
    "reshaped": (lambda x, w, r: ((x @ w).flatten() > r.flatten().flip(0)).float(), True),
    "row and column operands": (lambda x, w, r: (x @ w) * (r[0] > 0) + r[:, :1], True),
    "transposed": (lambda x, w, r: (x @ w).T.contiguous().relu(), True),
    "a shared left operand": (lambda x, w, r: F.silu(x @ w) * (x @ r[:40]), True),
    "halves": (_halves, True),
    "pairs": (_pairs, True),
    "maximum": (lambda x, w, r: (x @ w).amax(1), True),
    "argmin": (lambda x, w, r: (r[0] - 2 * x @ w).argmin(1), True),
    "down the columns": (lambda x, w, r: (x @ w).float().abs().sum(0), True),
    "argmax down the columns": (lambda x, w, r: (x @ w).argmax(0), True),
    "whole matrices": (lambda x, w, r: (torch.stack([x, r]) @ w).float().logsumexp((1, 2)), True),
    "everything": (lambda x, w, r: ((x @ w).float() - r).square().mean(), True),
    "cross entropy": (lambda x, w, r: F.cross_entropy((x @ w).float(), _targets(r), ignore_index=9), True),
    "stored and reduced": (_residual_and_its_norm, True),
    "its own operand": (_updates_its_operand, False),
    "softmax": (lambda x, w, r: (x @ w).float().softmax(1), False),
    "shifted": (lambda x, w, r: (x @ w).roll(1, 1) + 1, False),
}


def _neighbours_inputs():
    return whole(70, 40), whole(40, 40), whole(70, 40)


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_what_joins_a_matmul(name):
    function, is_fused = NEIGHBOURS[name]
    steps = steps_of(function, *_neighbours_inputs())
    (matmul,) = (step for step in steps if isinstance(step, TileMatmul | Contraction))
    whole_results = {store.buffer for store in matmul.stores}
    assert (
        any(buffer in whole_results for step in steps if step is not matmul for buffer in step.reads)
        != is_fused
    )


def test_every_neighbour_gives_eagers_values():
    """In few sources, since compiling is what takes the time."""
    functions = [
        function for name, (function, _) in NEIGHBOURS.items() if name not in ("in place", "its own operand")
    ]
    for on, share in (("wgmma", functions[::2]), ("mma", functions[1::2])):
        given = [each for _ in share for each in _neighbours_inputs()]

        def together(tensors, share=share):
            return [function(*tensors[3 * at : 3 * at + 3]) for at, function in enumerate(share)]

        generated(together, given, on=on, splits=1).check(given)
    for name in ("in place", "its own operand"):
        given = _neighbours_inputs()
        generated(NEIGHBOURS[name][0], *given).check(*given, units=0)


def on_the_cpu(function, *examples):
    def choose(plan):
        schedule = plan.default_schedule()
        for name, settings in schedule.steps:
            if hasattr(settings, "library") and plan.spaces[name].fused:
                schedule = schedule.with_settings(name, settings.changed(library=0, epilogue=1))
        return schedule

    return Traced(function, examples).kernel("cpu-tuned", choose=choose)


def test_the_cpu_core_takes_the_same_epilogues():
    apart = ("in place", "its own operand")
    functions = [function for name, (function, _) in NEIGHBOURS.items() if name not in apart]
    given = [each for _ in functions for each in _neighbours_inputs()]

    def together(tensors):
        return [function(*tensors[3 * at : 3 * at + 3]) for at, function in enumerate(functions)]

    kernel = on_the_cpu(together, given)
    assert kernel.source.count("kw::fused_product<") == len(functions) - 2
    kernel.check(given)
    given = _neighbours_inputs()
    on_the_cpu(NEIGHBOURS["in place"][0], *given).check(*given, units=0)


def test_a_cpu_merges_the_reductions_of_its_blocks_and_stores_no_logits():
    def losses(x, w, b, t):
        y = x @ w.T + b
        return y.argmax(1), y.logsumexp(1), F.cross_entropy(y, t, reduction="none")

    x, w, b = whole(400, 8).float(), whole(1700, 8).float(), torch.zeros(400, 1700)
    b[0, :900], b[1], b[2, 1200], b[3, [840, 1670]], x[4] = -torch.inf, -torch.inf, torch.inf, torch.nan, 0
    given = x, w, b, torch.randint(900, 1700, (400,))
    kernel = on_the_cpu(losses, *given)
    assert "matmul_out" not in kernel.source
    kernel.check(*given)


def test_partial_reductions_keep_ties_infinities_and_nan():
    def reductions(x, w, b):
        y = (x @ w.T).float() + b
        return y.argmax(1), y.logsumexp(1), y.amin(1)

    x, w, b = whole(6, 8), whole(300, 8), torch.zeros(6, 300)
    b[0, :130], b[1], b[2, 200], b[3, [140, 270]], x[4] = -torch.inf, -torch.inf, torch.inf, torch.nan, 0
    kernel = generated(reductions, x, w, b, **PING_PONG)
    kernel.check(x, w, b)


def test_an_operand_is_computed_as_it_is_loaded():
    def gathered(x, rows, w, scales):
        return x[rows] @ (w.bfloat16() * scales[:, None]).T

    given = x, rows, w, scales = whole(50, 136), torch.randint(0, 50, (20,)), whole(72, 136).half(), whole(72)
    assert len(steps_of(gathered, *given, prologue=1)) == 1
    # Threads that decode weights have no time for more, so the gather stays a step.
    assert len(steps_of(gathered, x, rows, w.to(torch.int8), scales, prologue=1)) == 2
    for on in ("wgmma", "mma"):
        generated(gathered, *given, on=on, prologue=1).check(*given, units=0)


def test_a_long_sum_is_split_between_blocks():
    def layer(a, b, c):
        return (a @ b).relu() + c

    given = whole(24, 1096), whole(1096, 72), whole(72)
    kernel = generated(layer, *given, splits=4)
    kernel.check(*given, units=0)
    kernel.check(whole(3, 8), whole(8, 8), whole(8), units=0)


def _hard_floats(m, k, n):
    """Pairs of operands that scaled halves alone would get wrong."""
    a, b, decades = torch.randn(m, k), torch.randn(k, n), torch.logspace(-15, 15, k)
    yield a, b
    yield a * decades, b / decades[:, None]
    yield a * torch.logspace(-30, 30, m)[:, None], b * torch.logspace(-7, 7, n)
    yield a * 1e-41, b * 1e30
    yield (a * 20).softmax(1), b * (torch.rand(k, n) < 0.05)
    special = a.clone()
    special[0, 1], special[2, 3], special[4, :2] = torch.inf, torch.nan, torch.tensor([3e38, 1e-30])
    yield special, torch.cat([b[:1] * 0, b[1:]])


@pytest.mark.parametrize(
    ("on", "precision", "halves", "error"),
    [("wgmma", "strict", 2, 2**-21), ("mma", "strict", 2, 2**-21), ("wgmma", "tf32", 1, 2**-9)],
)
def test_floats_on_tensor_cores_are_accurate_for_every_input(on, precision, halves, error):
    sizes = 20, 136, 24
    kernel = generated(torch.matmul, *next(_hard_floats(*sizes)), on=on, precision=precision, halves=halves)
    for a, b in _hard_floats(*sizes):
        result, exact, scale = (
            kernel(a, b).double(),
            a.double() @ b.double(),
            a.abs().double() @ b.abs().double(),
        )
        finite = exact.isfinite()
        torch.testing.assert_close(result[~finite], exact[~finite], equal_nan=True)
        assert ((result - exact).abs() <= error * scale + 2**-149)[finite].all()


def test_tf32_rounds_its_operands_to_the_nearest():
    a, b = torch.rand(40, 72) + 1, torch.rand(72, 24) + 1
    kernel = generated(torch.matmul, a, b, precision="tf32", halves=0)
    for misaligned in (False, True):
        # Truncation would lose 7e-4 of every sum.
        assert abs((kernel(a, b, misaligned=misaligned) / (a @ b) - 1).mean()) < 5e-5


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["wgmma", "mma"])
@pytest.mark.parametrize(
    ("function", "dtype"), [(lambda a, b: a @ b.T, torch.bfloat16), (lambda a, b: a.T @ b, torch.float16)]
)
def test_the_twins_give_what_the_hardware_gives(on, function, dtype):
    given = whole(328, 328, dtype=dtype), whole(328, 328, dtype=dtype)
    hardware = generated(function, *given, on=on)
    twins = replace(hardware, source=f"#define KERNWRIGHT_TWINS\n{hardware.source}")
    assert hardware.target.execution == "native"
    assert torch.equal(twins(*given), hardware(*given))
    hardware.check(*given, units=0)


@pytest.mark.needs("nvcc")
def test_nvcc_neither_spills_nor_serializes(fused, tmp_path):
    assert_clean_under_nvcc(fused.source, "sm_90a" if "wgmma" in fused.source else "sm_80", tmp_path)


@pytest.mark.needs("hipcc")
@pytest.mark.parametrize("arch", ["gfx90a", "gfx906"])
@pytest.mark.sampled
def test_hipcc_accepts_the_amd_atoms(arch):
    given = (
        whole(40, 72, dtype=torch.float16),
        whole(24, 72, dtype=torch.float16),
        whole(24, dtype=torch.float16),
    )
    assert b"solve_ex" in generated(gelu_linear, *given, on=arch).build(targets.compile_only).read_bytes()


@pytest.mark.parametrize("columns, depth", [(14336, 4096), (4096, 25088), (16384, 16384)])
def test_a_few_tokens_get_short_tiles_on_many_multiprocessors(columns, depth):
    shapes = (10, depth), (columns, depth), [columns]
    traced = Traced(gelu_linear, [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes], "cuda")
    (_, tile), *_ = make_plan(traced.graph, target_for("cuda", "sm_90a")).default_schedule().steps
    assert (tile.rows, tile.cluster) == (64, 1) and tile.splits * columns // tile.columns >= 64
