"""Every schedule is right, not only the default one."""

import random
from dataclasses import replace

import pytest
import torch
from compiling import IN_A_CAMPAIGN, Traced, random_schedule, target_for, with_knobs
from operator_cases import CASES, make_arguments

from kernwright import targets
from kernwright.compiler.lowering.plan import make_plan

pytestmark = pytest.mark.needs("g++")


def check_at_every_size(name, form, choose, arch=None, tuned_for="example"):
    function, *specs = CASES[name]
    traced = Traced(function, make_arguments(specs, tuned_for))
    kernel = traced.kernel(form, arch, choose)
    for sizes in ("example", "odd", "tiny"):
        if traced.admits(*(arguments := make_arguments(specs, sizes))):
            kernel.check(*arguments)
    return kernel


@pytest.mark.parametrize(
    "name", [*list(CASES)[::4], *(pytest.param(name, marks=IN_A_CAMPAIGN) for name in list(CASES)[2::4])]
)
@pytest.mark.parametrize("form", ["cpu-tuned", "cuda-tuned"])
@pytest.mark.sampled
def test_a_random_schedule_matches_eager(name, form):
    check_at_every_size(name, form, random_schedule(random.Random(name)))


@pytest.mark.parametrize(
    ("name", "knobs", "sign"),
    [
        ("softmax", {"keep": 1, "online": 0, "prefetch": 1, "stream": 1}, "kept_exp"),
        ("softmax", {"keep": 0, "online": 1, "tasks": 16, "prefetch": 0}, "kw::SumExp"),
        ("softmax", {"across_rows": 1, "keep": 0, "online": 1, "tile": 2}, "by_lane"),
        ("layer norm", {"across_rows": 1, "tasks": 8, "lanes": 2}, "splits"),
        ("arg reductions", {"tasks": 16, "unroll": 8}, "kw::Best"),
        ("batch norm", {"stream": 1}, "kw::stream"),
        ("transposes", {"stream": 1}, "kw::transpose"),
        ("softmax", {"tile": 4}, "row_tile_end"),
        ("layer norm", {"tile": 8, "prefetch": 1}, "row_tile_end"),
        ("long scans", {"tasks": 8}, "so_far.value = "),
    ],
)
@pytest.mark.sampled
def test_each_cpu_method(name, knobs, sign):
    assert sign in check_at_every_size(name, "cpu-tuned", with_knobs(**knobs)).source


def test_the_sums_of_few_rows_can_be_streamed():
    knobs = with_knobs(across_rows=1, tile=1, prefetch=1, stream=1)
    kernel = Traced(lambda x: x.sum(0), (torch.randn(5, 256),)).kernel("cpu-tuned", choose=knobs)
    assert "kw::stream(&out" in kernel.source
    for shape in ((5, 256), (3, 77), (100, 2)):
        kernel.check(torch.randn(shape))


@pytest.mark.parametrize(("threads", "rows", "streams"), [(2, 2048, 1), (2, 512, 0), (32, 2048, 0)])
def test_a_few_threads_do_not_count_on_a_large_hosts_whole_cache(threads, rows, streams):
    target = target_for("cpu")
    target = replace(target, hardware=replace(target.hardware, threads=threads, last_cache_bytes=300 << 20))
    (space,) = make_plan(Traced(torch.relu, (torch.zeros(rows, 4096),)).graph, target).spaces.values()
    assert space.default().stream == streams


def test_what_goes_into_a_scan_is_kept_between_passes():
    (x,) = make_arguments(["M N"])
    kernel = Traced(lambda x: x.tanh().cumsum(1).softmax(1), (x,)).kernel(
        "cpu-tuned", choose=with_knobs(keep=1, online=0)
    )
    assert "kept_tanh" in kernel.source
    kernel.check(x)


@pytest.mark.parametrize("form", ["cuda-tuned", "hip-tuned"])
@pytest.mark.parametrize(
    ("name", "knobs", "sign"),
    [
        ("softmax", {"threads": 256, "rows": 2, "online": 1}, "kw::SumExp"),
        ("layer norm", {"blocks": 20, "resident": 0, "threads": 8, "rows": 8}, "phase2"),
        (
            "layer norm",
            {"across_rows": 1, "vec": 2, "blocks": 6, "resident": 0, "threads": 32, "rows": 4},
            "[VEC]",
        ),
        ("arg reductions", {"blocks": 20, "resident": 0, "threads": 64, "rows": 1}, "kw::Best"),
        ("odd rows", {}, "edge"),
        ("transposes", {}, "_transposed"),
        ("depthwise", {}, "kw::Window"),
        ("depthwise", {"coarsen": 2}, "_coarsened"),
        ("long scans", {"blocks": 10, "resident": 0}, "kw::Split"),
    ],
)
def test_each_gpu_method(name, knobs, sign, form):
    assert sign in check_at_every_size(name, form, with_knobs(**knobs)).source


@pytest.mark.parametrize(
    ("name", "knobs", "sign"),
    [
        ("transposes", {}, "__shared__ float a_transposed"),
        ("group norm", {}, ".quotient("),
        ("depthwise", {}, "_coarsened"),
        ("max pool", {"coarsen": 2}, "_coarsened"),
    ],
)
def test_each_gpu_method_for_odd_sizes(name, knobs, sign):
    assert sign in check_at_every_size(name, "cuda-tuned", with_knobs(**knobs), tuned_for="odd").source


def test_a_cluster_holds_a_row():
    """The emulator has no clusters, so it takes the launcher's other path."""
    knobs = {"cluster": 4, "threads": 64, "rows": 1, "items": 1, "resident": 1}
    assert "merge_blocks" in check_at_every_size("layer norm", "cuda-tuned", with_knobs(**knobs)).source


@pytest.mark.parametrize(
    "name", ["halves", "max pool", "arg reductions", "scans", "layer norm", "transposes"]
)
def test_narrower_vectors(name):
    if target_for("cpu").hardware.isa != "avx512":
        pytest.skip("the other tests already run this CPU's widest vectors, which are not AVX-512")
    check_at_every_size(name, "cpu-tuned", None, "avx2")


def _everything(x, w, index, image):
    row = (x.softmax(1) * w).cumsum(1).gather(1, index)
    return (
        row.sort(1)[0],
        x.var(0),
        x.half().argmax(1),
        image.T.contiguous(),
        x.scatter_add(1, index, row),
        image[-20:, :20] + 1,
    )


@pytest.mark.parametrize(
    ("form", "arch"),
    [
        pytest.param("cuda-tuned", "sm_90a", marks=pytest.mark.needs("nvcc")),
        pytest.param("hip-tuned", "gfx906", marks=pytest.mark.needs("hipcc")),
        pytest.param("hip-tuned", "gfx90a", marks=pytest.mark.needs("hipcc")),
        pytest.param("hip-baseline", "gfx906", marks=pytest.mark.needs("hipcc")),
        pytest.param("cpu-tuned", "neon", marks=pytest.mark.needs("aarch64-linux-gnu-g++")),
    ],
)
@pytest.mark.sampled
def test_the_real_compiler_accepts_it(form, arch):
    traced = Traced(_everything, make_arguments(["M L:bfloat16", "L:bfloat16", "M K<L", "H W"]))
    built = traced.kernel(form, arch).build(targets.compile_only)
    assert b"solve_ex" in built.read_bytes()


def test_a_norm_of_permuted_rows_reads_and_stores_in_the_order_of_memory():
    def norm(x):
        return torch.nn.functional.normalize(x.transpose(1, 2).flatten(1))

    traced = Traced(norm, [x := torch.randn(3, 32, 96)])
    plan = make_plan(traced.graph, target_for("cuda"))
    assert [bool(settings.transposed) for _, settings in plan.default_schedule().steps] == [False, True]
    for form in ("cpu-tuned", "cuda-tuned"):
        traced.kernel(form).check(x)
