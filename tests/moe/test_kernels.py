"""The GPU kernels' logic: in Triton's interpreter, and again on a GPU where there is one."""

import mmap
import random
from dataclasses import replace

import pytest
import torch
from expert_layers import SMALL_HOPPER, TOLERANCE, assert_right, in_fp8, random_layer, run_kernels, run_plan
from triton.runtime import interpreter

from kernwright.moe import Activation, Settings, Tile
from kernwright.moe.chip import chip_of
from kernwright.moe.kernels import pipeline
from kernwright.moe.kernels.launch import Launches
from kernwright.moe.kernels.pipeline import plan
from kernwright.moe.kernels.sort import add_sort
from kernwright.moe.settings import KERNEL_STAGES, SWITCHES, Geometry
from kernwright.moe.weights import Projection

SMALL = Geometry(64, 48, 4, 2, "fp16")
POINTERS = Tile(64, 32, resident=0)
COPY_ENGINE = Tile(64, 32, tma_loads=True, tma_stores=True, flatten=True, group_m=2)
VECTORS = Tile(32, 32, stages=1)
PLAIN = Settings(block_m=16, gemm1=POINTERS, gemm2=POINTERS, gemv1=VECTORS, gemv2=VECTORS)
UNFUSED = replace(PLAIN, fuse_gather=False, fuse_activation=False)
PATHS = {
    "pointers": PLAIN,
    "tma": replace(PLAIN, persistent=True, gemm1=COPY_ENGINE, gemm2=COPY_ENGINE),
    "decode": replace(PLAIN, decode=True),
}
every_path = pytest.mark.parametrize("settings", PATHS.values(), ids=PATHS)


def check(layer, settings, tolerance=None):
    assert_right(run_kernels(layer, settings), layer, tolerance)


def with_tiles(settings, **changes):
    return replace(
        settings, gemm1=replace(settings.gemm1, **changes), gemm2=replace(settings.gemm2, **changes)
    )


@every_path
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_dtypes(device, settings, dtype):
    check(random_layer(replace(SMALL, dtype=dtype), 3, device), settings)


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_changes_the_launches_and_not_the_result(device, switch):
    layer, base = random_layer(SMALL, 5, device), PATHS["tma"]
    flipped = replace(base, **{switch: not getattr(base, switch)})
    check(layer, flipped)

    def outline(settings):
        launches = plan(layer, settings, SMALL_HOPPER).launches
        return [{k: v for k, v in each.arguments.items() if k.isupper()} for each in launches]

    assert outline(flipped) != outline(base)


def test_random_layers_and_settings(device, request):
    for seed in range(request.config.getoption("campaign") or 6):
        rng = random.Random(seed)

        def coin(rng=rng):
            return rng.random() < 0.5

        def tile(rng=rng):
            switches = {
                name: coin() for name in ("swap", "tma_loads", "tma_stores", "short_tails", "flatten")
            }
            sizes = rng.choice([64, 128, 256]), rng.choice([32, 64])
            return Tile(*sizes, stages=2, group_m=rng.choice([1, 3]), resident=rng.randrange(3), **switches)

        experts, sizes = rng.randint(3, 5), [rng.choice([16, 50, 72, 144]) for _ in range(2)]
        dtype, local = rng.choice(["fp16", "bf16", "fp8"]), rng.randint(2, experts)
        geometry = Geometry(*sizes, experts, rng.randint(1, 3), dtype, local, transposed=coin())
        settings = replace(PLAIN, **{name: coin() for name in SWITCHES}, gemm1=tile(), gemm2=tile())
        settings = replace(
            settings, decode=seed % 5 == 4, split_k=rng.choice([1, 2]), block_m=rng.choice([16, 32])
        )
        layer = random_layer(geometry, rng.randint(1, 3 if settings.decode else 50), device, seed=seed)
        print(geometry, layer.tokens, settings)
        check(replace(layer, activation=replace(layer.activation, interleaved=coin())), settings)


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "relu", "clamped_swiglu"])
def test_activations_and_nan(device, function):
    layer = random_layer(Geometry(32, 32, 1, 1, "fp32"), 8, device)
    layer.x[3, 5] = torch.nan
    check(replace(layer, activation=Activation(function, alpha=1.3, limit=0.7)), PLAIN)


@every_path
@pytest.mark.parametrize("interleaved", [False, True])
def test_transposed_and_biased(device, settings, interleaved):
    layer = random_layer(replace(SMALL, transposed=True), 3, device)
    layer = replace(layer, activation=replace(layer.activation, interleaved=interleaved))
    check(layer, replace(settings, split_k=2))


@pytest.mark.parametrize("settings", [PLAIN, PATHS["tma"], with_tiles(PATHS["tma"], short_tails=True)])
def test_counts_at_a_tiles_edge_and_experts_without_tokens(device, settings):
    counts = torch.tensor([0, 31, 32, 0, 33, 16, 17, 1, 0])
    index = torch.arange(len(counts)).repeat_interleave(counts)
    index = index[torch.randperm(len(index), generator=torch.Generator().manual_seed(0)), None]
    check(
        random_layer(Geometry(32, 32, len(counts), 1, "fp16"), len(index), device, index),
        replace(settings, block_m=32),
    )


@every_path
def test_all_tokens_on_one_expert_and_twice(device, settings):
    tokens = 2 if settings.decode else 20
    check(random_layer(SMALL, tokens, device, torch.full((tokens, 2), 3)), settings)


@every_path
@pytest.mark.parametrize("local", [4, 2])
def test_experts_of_other_ranks_add_nothing(device, settings, local):
    index = torch.tensor([[4, 1], [4, 4], [-1, 4], [3, 0]])
    layer = random_layer(replace(SMALL, local_experts=local), 4, device, index)
    layer.top_k_weights[1] = torch.nan
    check(layer, settings)
    check(replace(layer, top_k_index=torch.full_like(layer.top_k_index, 4)), settings)


@every_path
@pytest.mark.parametrize(("hidden", "intermediate"), [(2880, 16), (16, 2880)])
def test_2880_is_no_multiple_of_the_tile(device, settings, hidden, intermediate):
    if device.type == "cpu":  # The interpreter's time goes by tiles, whatever their size.
        wide = replace(VECTORS, block_n=1024, block_k=512)
        settings = replace(with_tiles(settings, block_n=1024, block_k=512), gemv1=wide, gemv2=wide)
    check(
        random_layer(Geometry(hidden, intermediate, 2, 1, "fp16"), 1, device, torch.tensor([[1]])), settings
    )


@pytest.mark.parametrize(("intermediate", "block_n"), [(192, 128), (144, 256)])
@pytest.mark.parametrize("swap", [False, True])
def test_fp8_scales_follow_their_blocks(device, intermediate, block_n, swap):
    """Against an oracle that rounds the activations alike, the error is that of bf16 and not of fp8."""
    layer = random_layer(Geometry(272, intermediate, 2, 1, "fp8"), 4, device, torch.ones(4, 1).long())
    layer.x[:, 128:256] *= 3
    out = run_kernels(layer, with_tiles(PATHS["tma"], block_n=block_n, block_k=128, swap=swap))
    assert_right(out, layer, TOLERANCE["bf16"], rounded=in_fp8)


def test_decode_leaves_fp8_activations_unrounded(device):
    settings = replace(PATHS["decode"], gemv1=Tile(64, 256), gemv2=Tile(64, 64))
    check(random_layer(Geometry(272, 144, 2, 2, "fp8"), 1, device), settings, TOLERANCE["bf16"])


@every_path
def test_strided_and_unaligned_tensors(device, settings):
    layer = random_layer(SMALL, 3, device)

    def shifted(tensor):
        return torch.nn.functional.pad(tensor, (1, 2))[..., 1:-2]

    index, weights = layer.top_k_index.int().T.contiguous().T, shifted(layer.top_k_weights.bfloat16())
    gate_up, down = (Projection(shifted(each.weight)) for each in (layer.gate_up, layer.down))
    check(
        replace(
            layer, x=shifted(layer.x), top_k_index=index, top_k_weights=weights, gate_up=gate_up, down=down
        ),
        settings,
    )


@pytest.mark.parametrize(("slots", "experts"), [(1, 1), (300, 5), (2100, 300), (16500, 3)])
def test_the_sort_is_stable_and_its_tiles_cover_each_row_once(device, slots, experts):
    index = torch.randint(experts + 1, (slots, 1), generator=torch.Generator().manual_seed(1))
    layer = random_layer(Geometry(16, 16, experts, 1), slots, device, index)
    made = Launches(layer.x, chip_of(device), overlap=True)
    sort = add_sort(made, layer, replace(PLAIN, block_m=64))
    run_plan(made)
    counts = torch.bincount(index.flatten(), minlength=experts + 1)[:experts]
    rows, ends = int(counts.sum()), counts.cumsum(0).tolist()
    order = index.flatten().argsort(stable=True)[:rows]
    tiles = [
        [expert, top, min(top + 64, end)]
        for expert, end in enumerate(ends)
        for top in range(end - counts[expert], end, 64)
    ]
    assert sort.used.tolist() == [len(tiles), rows]
    assert sort.order[:rows].tolist() == order.tolist()
    assert sort.position.tolist() == torch.full((slots,), -1).index_put((order,), torch.arange(rows)).tolist()
    assert sort.tiles[: len(tiles), :3].tolist() == tiles


def test_every_kernel_has_a_stage():
    layer = random_layer(replace(SMALL, dtype="fp8"), 2000)
    launches = [each for s in (UNFUSED, PATHS["decode"]) for each in plan(layer, s, SMALL_HOPPER).launches]
    assert {each.name for each in launches} == set(KERNEL_STAGES) - {"kernwright_moe_route"}


def untouched(shape, dtype, strides=None):
    """A tensor of gigabytes that takes memory only where it is touched."""
    like = (
        torch.empty(shape, device="meta")
        if strides is None
        else torch.empty_strided(shape, strides, device="meta")
    )
    size = like.untyped_storage().nbytes() // 4 * dtype.itemsize
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    return torch.frombuffer(pages, dtype=dtype).as_strided(shape, like.stride())


@pytest.mark.parametrize("settings", [*PATHS.values(), replace(PLAIN, fuse_gather=False)])
def test_weights_and_tokens_past_2_31_elements(settings):
    """The experts lie as far apart as with E=512, H=4096 and I=1024, and the last ones are chosen."""
    small = random_layer(SMALL, 3)
    spread = []
    for weight in (small.gate_up.weight, small.down.weight):
        far = untouched((512, *weight.shape[1:]), weight.dtype, (2 * 4096 * 1024, weight.shape[2], 1))
        far[508:] = weight
        spread.append(Projection(far))
    x = untouched(small.x.shape, small.x.dtype, (2**30 + 64, 1)).copy_(small.x)
    layer = replace(small, x=x, top_k_index=small.top_k_index + 508, gate_up=spread[0], down=spread[1])
    assert_right(run_kernels(layer, settings), small)


@pytest.mark.parametrize(("settings", "dtype"), [(PLAIN, "fp16"), (PATHS["tma"], "fp16"), (UNFUSED, "fp8")])
def test_sorted_rows_past_2_31_elements(settings, dtype, monkeypatch):
    """As with 100,000 tokens, k=6 and I=2048, but only the last rows exist: the sort's are moved there."""
    far, layer = 2**26, random_layer(replace(SMALL, dtype=dtype), 5)

    def moved_sort(made, *arguments):
        sort = add_sort(made, *arguments)
        run_plan(made)
        made.launches.clear()
        order = untouched((far + len(sort.order),), torch.int32)
        order[far:] = sort.order
        sort.tiles[:, 1:] += far
        sort.used[1] += far
        return replace(sort, order=order, position=sort.position + far)

    monkeypatch.setattr(pipeline, "add_sort", moved_sort)
    monkeypatch.setattr(
        Launches, "buffer", lambda _, *shape, dtype=None: untouched(shape, dtype or layer.x.dtype)
    )
    made, program_id = (
        plan(layer, settings, SMALL_HOPPER),
        interpreter.InterpreterBuilder.create_get_program_id,
    )

    def later_program_id(builder, axis):
        handle = program_id(builder, axis)
        handle.data += skipped
        return handle

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_get_program_id", later_program_id)
    for launch in made.launches:  # A kernel that walks all rows starts at the last ones.
        skipped = far // launch.arguments["ROWS"] if "ROWS" in launch.arguments else 0
        run_plan(replace(made, launches=[replace(launch, programs=launch.programs - skipped)]))
    assert_right(made.out, layer)
