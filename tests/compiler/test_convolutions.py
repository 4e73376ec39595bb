"""Generated convolutions on tensor cores. The emulator runs the twins of the atoms."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from compiling import Kernel, Traced, target_for
from tensor_cores import assert_clean_under_nvcc, choosing, generated, judged, whole

from kernwright import targets
from kernwright.compiler import emit
from kernwright.compiler.lowering.plan import make_plan

pytestmark = pytest.mark.needs("g++")

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def layer(x, w, b, r):
    return F.conv2d(x, w, b, padding=1).relu() + r


def layer_inputs(batch, inputs, outputs, height, width):
    shapes = (
        (batch, inputs, height, width),
        (outputs, inputs, 3, 3),
        [outputs],
        (batch, outputs, height, width),
    )
    return [whole(*shape, dtype=F32) for shape in shapes]


@pytest.fixture(scope="module")
def fused():
    return generated(layer, *layer_inputs(2, 10, 20, 9, 13), precision="tf32")


def test_a_convolution_takes_its_bias_activation_and_residual_at_any_dims(fused):
    assert re.findall(r"\n(\w+)_kernel\(", fused.source) == ["pack_w", "convolution"]
    # More boxes than blocks, more chunks than stages, and several tiles of outputs.
    for sizes in ((2, 10, 20, 9, 13), (3, 2, 3, 19, 27), (2, 140, 35, 2, 3)):
        fused.check(*layer_inputs(*sizes), units=0, misaligned=True)


def test_filters_are_packed_by_full_blocks():
    plan = make_plan(Traced(layer, layer_inputs(2, 256, 256, 9, 13), "cuda").graph, target_for("cuda"))
    schedule = choosing("wgmma")(plan)
    (name, packing), _ = plan.completed(schedule, plan.program_for(schedule)).steps
    assert name == "run_pack_w" and not packing.transposed


def test_an_update_in_place_happens_once_where_lanes_repeat_an_output():
    def update(x, w, r):
        r.add_(F.conv_transpose2d(x, w, stride=2))

    given = [whole(*shape, dtype=F32) for shape in ((2, 3, 5, 6), (3, 4, 3, 3), (2, 4, 11, 13))]
    kernel = generated(update, *given, precision="tf32", rows=16, columns=256, own_rows=2, own_columns=4)
    assert kernel.source.count("__global__") == 2
    kernel.check(*given, units=0)


def test_tiles_that_start_within_a_row():
    given = whole(2, 8, 21, 37), whole(8, 8, 3, 3)
    kernel = generated(F.conv2d, *given, rows=16, columns=128, own_columns=2, depth=8)
    assert re.search(r"COLUMNS=\*/35,\s+/\*RUN=\*/128", kernel.source)
    for x in (given[0], whole(1, 8, 9, 80), whole(3, 8, 40, 4)):
        kernel.check(x, given[1], units=0)


def _convolution(rank, transposed=False, **options):
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    return lambda x, w: function(x, w, **options)


@pytest.mark.parametrize(
    ("on", "dtype", "function", "shapes"),
    [
        (
            "wgmma",
            BF16,
            _convolution(2, stride=2, dilation=(1, 2), padding=(2, 1)),
            [(3, 19, 11, 17), (24, 19, 2, 3)],
        ),
        (
            "wgmma",
            F16,
            _convolution(1, True, stride=3, dilation=2, output_padding=1),
            [(2, 3, 50), (3, 17, 5)],
        ),
        ("mma", BF16, _convolution(3, padding=1, groups=2), [(2, 6, 3, 4, 5), (8, 3, 3, 3, 3)]),
        ("gfx942", F16, _convolution(2, stride=2, padding=(2, 1)), [(2, 19, 11, 17), (24, 19, 2, 3)]),
    ],
)
def test_each_instruction_and_geometry(on, dtype, function, shapes):
    given = [whole(*shape, dtype=dtype) for shape in shapes]
    generated(function, *given, on=on).check(*given, units=0)


def test_strict_floats_are_accurate_for_every_input():
    function = _convolution(3, True, stride=2, padding=1, output_padding=1, groups=2)
    x, w, decades = torch.randn(2, 12, 2, 3, 4), torch.randn(12, 5, 3, 3, 3), torch.logspace(-15, 15, 12)
    special = x.clone()
    special[0, 0, 0, 0, 0], special[1, 7, 1, 1, 1], special[1, 2, 0, 0, 3] = torch.inf, torch.nan, 3e38
    kernel, decades = generated(function, x, w), decades.view(-1, 1, 1, 1)
    for a, b in ((x, w), (x * decades, w / decades[..., None]), (x * 1e-41, w * 1e30), (special, w / 8)):
        result, exact = kernel(a, b).double(), function(a.double(), b.double())
        finite, scale = exact.isfinite(), function(a.abs().double(), b.abs().double())
        torch.testing.assert_close(result[~finite], exact[~finite], equal_nan=True)
        assert ((result - exact).abs() <= 2**-21 * scale)[finite].all()


def test_an_infinite_filter_meets_the_padding_as_in_eager():
    x, w = torch.rand(2, 9, 20) + 1, torch.rand(5, 9, 2)
    w[1, 2, 0] = torch.inf
    generated(_convolution(1, padding=3), x, w).check(x, w)


def _random_convolution(rng):
    rank, groups, transposed = rng.randint(1, 3), rng.choice((1, 1, 2, 3)), rng.random() < 0.5
    taps, stride, gaps = ([rng.randint(1, most) for _ in range(rank)] for most in (5 - rank // 3 * 2, 3, 2))
    options = {"stride": stride, "dilation": gaps, "padding": [rng.randint(0, n // 2) for n in taps]}
    options |= {"output_padding": [rng.randrange(n) for n in stride]} if transposed else {}
    inputs, outputs = rng.randint(5, 40), rng.randint(2, 70)
    sizes = [(n - 1) * gap + rng.randint(2, (90, 20, 6)[rank - 1]) for n, gap in zip(taps, gaps, strict=True)]
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    shapes = (rng.randint(2, 3), inputs * groups, *sizes), (*channels, *taps)
    return _convolution(rank, transposed, groups=groups, **options), shapes


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_geometries_and_tiles(seed):
    rng = random.Random(seed)
    function, shapes = _random_convolution(rng)
    dtype, precision = rng.choice([(F32, "strict"), (F32, "tf32"), (F16, "strict")])
    given = [whole(*shape, dtype=dtype) for shape in shapes]
    generated(function, *given, precision=precision, rng=rng).check(*given, units=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "precision"), [(F32, "strict"), (F32, "tf32"), (BF16, "strict")])
def test_the_judge_passes_it(dtype, precision, tmp_path):
    given = [each.to(dtype) for each in layer_inputs(4, 40, 72, 30, 45)]
    kernel = generated(layer, *given, precision=precision)
    verdict = judged(kernel, kernel.source, tmp_path)
    assert verdict.passed, verdict.failure


@pytest.mark.needs("nvcc")
def test_nvcc_neither_spills_nor_serializes(fused, tmp_path):
    assert_clean_under_nvcc(fused.source, "sm_90a", tmp_path)


def blocks(x, a, b, c):
    """A residual block, a result that is returned and read, and an image that two convolutions read."""
    y = F.conv2d(x, a, padding=1).relu()
    z = (F.conv2d(y, b, padding=1) + y).relu()
    last = F.conv_transpose2d(z, c, stride=2)
    return last, last.mean((2, 3)), F.conv2d(y, b, stride=2).sign()


def _with_channels_last(*given):
    graph = Traced(blocks, given, "cuda").graph
    plan = make_plan(graph, target_for("cuda"), ["cudnn"])
    return plan, choosing("cudnn", channels_last=1)(plan)


def _blocks_inputs():
    shapes = (2, 8, 10, 12), (16, 8, 3, 3), (16, 16, 3, 3), (16, 8, 2, 2)
    return [whole(*shape, dtype=F32).sign() for shape in shapes]


def test_neighbours_transpose_for_cudnn():
    plan, schedule = _with_channels_last(*_blocks_inputs())
    steps = plan.program_for(schedule).steps
    parts = [part for step in steps for part in getattr(step, "members", [step])]
    apart = {part.name.removeprefix("run_transpose_") for part in parts if "transpose" in part.name}
    assert apart == {"x", "a", "b", "c", "out0"}


@pytest.mark.gpu
def test_cudnn_gives_eagers_values_with_the_channels_last():
    plan, schedule = _with_channels_last(*(given := _blocks_inputs()))
    text = emit.tuned(plan, schedule, targets.build_command(plan.target, "kernel.cu", ["cudnn"]))
    Kernel(Traced(blocks, given, "cuda"), plan.target, text).check(*given)
