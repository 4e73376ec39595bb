"""Matrix products and convolutions through every back end, against PyTorch in double precision."""

import random
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import torch
from compiling import Kernel, Traced, assert_close, random_schedule, target_for, with_knobs
from tensor_cores import choosing
from torch.nn import functional

from kernwright import targets
from kernwright.compiler import emit
from kernwright.compiler.ir.steps import Contraction
from kernwright.compiler.lowering.contraction_space import BACK_ENDS
from kernwright.compiler.lowering.plan import make_plan
from kernwright.problem import abi
from kernwright.targets.libraries import installed_libraries
from kernwright.targets.toolchains import find_program

needs_nvcc = pytest.mark.skipif(find_program("nvcc") is None, reason="nvcc is not installed")
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def draw(dtype, *shapes):
    generator = torch.Generator().manual_seed(sum(map(sum, shapes)))
    if dtype.is_floating_point:
        return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    limits = torch.iinfo(dtype)
    return tuple(
        torch.randint(limits.min, limits.max, shape, generator=generator, dtype=dtype) for shape in shapes
    )


def products(a, b, c):
    """Both layouts of each operand, a matrix shared by the batch, and one that is part of a larger tensor."""
    shared = torch.bmm(a, b[0].expand(a.shape[0], -1, -1))
    return a @ b, b.mT @ a.mT, shared, a[0] @ c[:, 1].T


def product(a, b):
    return a @ b


def product_arguments(dtype, batch, m, n, k):
    return draw(dtype, (batch, m, k), (batch, k, n), (n + 1, 3, k))


def convolutions(x, w, v, u):
    """Every rank, with strides, dilations and groups, and phases of a transposed one that have no taps."""
    plane, line = x[:, :, 0], x[:, :, 0, 0]
    return (
        functional.conv3d(x, w, stride=(1, 2, 1), padding=(1, 1, 2)),
        functional.conv2d(plane, v, stride=(3, 2), padding=2, dilation=(2, 1), groups=2),
        functional.conv1d(line, w[:, :, 0, 0], stride=3),
        functional.conv_transpose3d(
            x, w.transpose(0, 1), stride=2, padding=(0, 1, 1), output_padding=(1, 0, 1)
        ),
        functional.conv_transpose2d(plane, u, stride=(2, 5), dilation=(2, 3), groups=2),
        functional.conv_transpose1d(line, w[:, :, 0, 0].transpose(0, 1), padding=1, dilation=2),
    )


def convolution(x, w):
    return functional.conv2d(x, w, padding=1)


def convolution_arguments(dtype, batch, outputs, *image):
    return draw(dtype, (batch, 6, *image), (outputs, 6, 2, 3, 4), (14, 3, 3, 4), (6, 5, 3, 4))


# The first set of each is traced. The others cross the edges of tiles, blocks and boxes, or have dims of 1.
PRODUCT_DIMS = [(3, 37, 53, 29), (2, 1, 1, 1), (1, 5, 1, 7), (2, 1, 9, 3), (1, 7, 6, 1), (2, 131, 421, 403)]
CONVOLUTION_DIMS = [(5, 11, 7, 9, 19), (1, 1, 2, 3, 4), (2, 35, 3, 21, 70)]
SUITES = {
    "products": (products, product_arguments, PRODUCT_DIMS),
    "convolutions": (convolutions, convolution_arguments, CONVOLUTION_DIMS),
    "product": (product, lambda dtype, *dims: product_arguments(dtype, *dims)[:2], PRODUCT_DIMS),
    "convolution": (
        convolution,
        lambda dtype, n, outputs, inputs, h, w: draw(dtype, (n, inputs, h, w), (outputs, inputs, 3, 2)),
        [(5, 11, 7, 9, 19), (1, 1, 1, 1, 1), (1, 20, 90, 6, 37)],
    ),
}


@cache
def traced(suite, dtype):
    function, arguments, dims = SUITES[suite]
    return Traced(function, arguments(dtype, *dims[0]))


def kernel_of(subject, target, back_end, choose=None, **knobs):
    """Every contraction goes through `back_end`."""
    plan = make_plan(subject.graph, target, [back_end] * (back_end != "tiled"))
    schedule = (choose or choosing(back_end, **knobs))(plan)
    steps = [step.name for step in plan.program.steps if isinstance(step, Contraction)]
    assert steps
    for name in steps:
        assert schedule.of(name).back_end == back_end and plan.spaces[name].is_valid(schedule.of(name))
    command = targets.build_command(target, f"kernel{target.suffix}", plan.libraries_used(schedule))
    return Kernel(subject, target, emit.tuned(plan, schedule, command))


def compare(result, function, arguments):
    dtype = arguments[0].dtype
    wide = F64 if dtype.is_floating_point else torch.int64
    exact = function(*(argument.to(wide) for argument in arguments))
    expected = torch.utils._pytree.tree_map(lambda tensor: tensor.to(dtype), exact)
    assert_close(result, expected, units=4 if dtype.itemsize == 2 else 48)


def check(kernel, arguments, **options):
    compare(kernel(*arguments, **options), kernel.traced.function, arguments)


def check_suite(suite, dtype, target, back_end, dim_sets=None, **options):
    kernel = kernel_of(traced(suite, dtype), target, back_end, **options)
    _, arguments, dims = SUITES[suite]
    for number, each in enumerate(dims[:dim_sets]):
        operands = arguments(dtype, *each)
        # Earlier releases may pin every dim of a batched product.
        if torch.__version__ >= "2.13" or kernel.traced.admits(*operands):
            check(kernel, operands, misaligned=True)
            if number == 0:
                check(kernel, operands)
    return kernel


def three_by_three(x, w, u):
    """Any padding, groups, a volume with a stride along its depth, and transposed ones."""
    plane, flat = x[:, :, 0], w[:, :, 0]
    return (
        functional.conv2d(plane, flat, padding=(2, 1)),
        functional.conv2d(torch.cat([plane, -plane], 1), u, padding=1, groups=2),
        functional.conv3d(x, w, stride=(2, 1, 1), padding=(1, 1, 3)),
        functional.conv_transpose2d(plane, flat.transpose(0, 1)),
        functional.conv_transpose3d(x, w.transpose(0, 1), padding=(0, 1, 1)),
    )


@pytest.mark.parametrize(
    ("dtype", "kind", "arch", "outputs"),
    [
        (F32, "cpu", None, 14),
        (F64, "cpu", "avx2", 14),
        (F16, "cpu", None, 14),
        (F32, "hip", None, 60),
        (BF16, "cuda", None, 20),
        pytest.param(F32, "cuda", None, 60, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.sampled
def test_winograds_transforms(dtype, kind, arch, outputs):
    def arguments(batch, outputs, *image):
        return draw(dtype, (batch, 13, *image), (outputs, 13, 2, 3, 3), (38, 13, 3, 3))

    on_cpu = kind == "cpu"
    target = targets.resolve(targets.TargetOptions("cpu", arch, threads=2)) if on_cpu else target_for(kind)
    subject = Traced(three_by_three, arguments(3 if on_cpu else 300, outputs, 3, 9, 37))
    plan = make_plan(subject.graph, target, rewrites=True)
    schedule = choosing("tiled")(plan)
    kernel = Kernel(subject, target, emit.tuned(plan, schedule, ["g++"]))
    assert "tiled_convolution" not in kernel.source and len(plan.rewrites(schedule)) == 5
    dim_sets = [(1, 1, 1, 1, 1), (2, 70, 2, 3, 6), (3, 14, 3, 9, 37), (2, 7, 2, 2, 150), (9, 25, 4, 7, 6)]
    for dims in dim_sets[: None if target.execution == "native" else 2]:
        check(kernel, arguments(*dims), misaligned=True)
    x, *weights = arguments(2, 7, 2, 8, 8)
    x[0, 3, 0, 4, 5] = torch.nan
    check(kernel, (x, *weights))


def require(library, target):
    if library != "tiled" and library not in installed_libraries(target):
        pytest.skip(f"{library} is not installed")
    return target


@pytest.mark.parametrize(
    ("suite", "dtype", "back_end"),
    [
        ("products", F32, "tiled"),
        ("products", F32, "onednn"),
        ("products", F32, "openblas"),
        ("product", F64, "openblas"),
        ("product", F64, "tiled"),
        ("product", BF16, "tiled"),
        ("product", torch.int8, "tiled"),
        ("convolutions", F32, "tiled"),
        ("convolutions", F32, "onednn"),
        ("convolution", F16, "tiled"),
        ("convolution", torch.int64, "tiled"),
    ],
)
@pytest.mark.sampled
def test_cpu_back_ends_are_right_at_any_dims(suite, dtype, back_end):
    check_suite(suite, dtype, require(back_end, target_for("cpu")), back_end)


@pytest.mark.parametrize(
    ("suite", "dtype", "kind"),
    [
        ("products", F32, "hip"),
        ("convolutions", F32, "hip"),
        ("product", torch.int8, "cuda"),
        ("convolution", BF16, "cuda"),
    ],
)
@pytest.mark.sampled
def test_gpu_tiles_are_right_at_32_and_64_lanes(suite, dtype, kind):
    check_suite(suite, dtype, target_for(kind), "tiled", dim_sets=5 if "product" in suite else 2)


@pytest.mark.parametrize("suite", ["product", "convolution"])
def test_onednn_multiplies_bfloat16(suite):
    target = require("onednn", target_for("cpu"))
    if target.hardware.isa != "avx512":
        pytest.skip("oneDNN has bfloat16 only with AVX-512")
    check_suite(suite, BF16, target, "onednn")


@pytest.mark.parametrize("kind", ["cpu", "hip"])
@pytest.mark.parametrize("suite", ["product", "convolution"])
def test_any_tile_that_the_search_can_reach_is_right(suite, kind):
    choose = random_schedule(random.Random(f"{suite} {kind}"), moves=12)
    check_suite(suite, F32, target_for(kind), "tiled", dim_sets=None if kind == "cpu" else 2, choose=choose)


@pytest.mark.parametrize("suite", ["product", "convolution"])
@pytest.mark.parametrize(
    "arch", [pytest.param("neon", marks=pytest.mark.needs("aarch64-linux-gnu-g++", "qemu-aarch64")), "avx2"]
)
def test_tiles_are_right_in_narrower_vectors(arch, suite):
    subject = traced(suite, F32)
    kernel, problem = kernel_of(subject, target_for("cpu", arch), "tiled"), subject.graph.problem
    result = torch.full_like(subject.function(*subject.examples), torch.nan)
    buffers = [targets.Buffer(tensor.numpy().tobytes(), 0) for tensor in (*subject.examples, result)]
    (outcome,) = targets.run(
        kernel.build(), abi.signature(problem, "cpu"), [[*buffers, *problem.dims.values()]]
    )
    assert outcome.failure is None
    result = torch.frombuffer(bytearray(outcome.buffers[-1]), dtype=F32).view_as(result)
    compare(result, subject.function, subject.examples)


@pytest.mark.parametrize(
    ("suite", "back_end"), [("product", "openblas"), ("convolution", "onednn"), ("convolution", "tiled")]
)
def test_threads_may_call_at_once_with_their_own_dims_and_thread_counts(suite, back_end):
    kernel = kernel_of(traced(suite, F32), require(back_end, target_for("cpu")), back_end)
    _, arguments, dims = SUITES[suite]
    library = kernel.library

    def call(number):
        library.set_threads(1 + number % 3)
        operands = arguments(F32, *dims[-(number % 2)])
        return kernel(*operands), operands

    with ThreadPoolExecutor(3) as pool:
        for result, operands in pool.map(call, range(12)):
            compare(result, kernel.traced.function, operands)


def test_the_command_in_the_heading_links_the_library_that_the_schedule_chose(tmp_path):
    target = require("openblas", target_for("cpu"))
    source = kernel_of(traced("product", F32), target, "openblas").source
    (tmp_path / "kernel.cpp").write_text(source)
    command = shlex.split(source.split("// Build: ")[1].splitlines()[0])
    subprocess.run([*command, "-Wl,--no-undefined"], cwd=tmp_path, check=True)

    plan = make_plan(traced("product", F32).graph, target, ["openblas", "onednn"])
    assert plan.libraries_used(plan.default_schedule()) == ("onednn",)
    assert plan.libraries_used(with_knobs(library=0)(plan)) == ()
    (space,) = plan.spaces.values()
    assert {each.back_end for each in space.neighbours(space.default())} == {"tiled", "openblas"}


@pytest.mark.parametrize(("length", "libraries"), [(3000, ()), (6, ("onednn",))])
def test_a_wide_stride_takes_onednn_only_where_rows_are_short(length, libraries):
    arguments = torch.empty(4, 64, length), torch.empty(32, 64, 3)
    graph = Traced(lambda x, w: functional.conv1d(x, w, stride=3), arguments).graph
    plan = make_plan(graph, target_for("cpu"), ["onednn"])
    assert plan.libraries_used(plan.default_schedule()) == libraries


@pytest.mark.parametrize(
    ("suite", "kind", "back_end"),
    [
        pytest.param("product", "cuda", "cublaslt", marks=needs_nvcc),
        pytest.param("convolution", "cuda", "cudnn", marks=needs_nvcc),
        pytest.param("convolution", "hip", "tiled", marks=pytest.mark.needs("hipcc")),
    ],
)
def test_the_real_compiler_accepts_it(suite, kind, back_end):
    target = target_for(kind, "gfx906" if kind == "hip" else None)
    require(back_end, replace(target, execution="native"))
    built = kernel_of(traced(suite, F32), target, back_end).build(targets.compile_only)
    assert b"solve_ex" in built.read_bytes()


def back_ends_of(function, shapes, kind="cpu", dtype=F32):
    plan = make_plan(Traced(function, draw(dtype, *shapes)).graph, target_for(kind), BACK_ENDS[1:])
    steps = [step for step in plan.program.steps if isinstance(step, Contraction)]
    return [plan.default_schedule().of(step.name).back_end for step in steps]


def test_memory_bound_contractions_fuse_and_the_rest_get_a_back_end_that_can_serve():
    def depthwise(x, w):
        return functional.conv2d(x, w, groups=x.shape[1])

    def overpadded(x, w):
        return functional.conv_transpose1d(x, w, dilation=3, output_padding=2)

    assert back_ends_of(product, [(40, 30), (30,)]) == []
    assert back_ends_of(depthwise, [(2, 6, 9, 10), (6, 1, 3, 3)]) == []
    assert back_ends_of(product, [(40, 30), (30, 20)], "cuda") == ["cublas"]
    assert back_ends_of(product, [(40, 30), (30, 20)], "hip") == ["rocblas"]
    assert back_ends_of(product, [(40, 30), (30, 20)], dtype=torch.int32) == ["tiled"]
    assert back_ends_of(overpadded, [(2, 6, 9), (6, 5, 3)], "cuda") == ["tiled"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F64, F16, BF16])
@pytest.mark.parametrize(
    ("suite", "back_end"),
    [
        ("products", "cublas"),
        ("products", "cublaslt"),
        ("products", "tiled"),
        ("convolutions", "cudnn"),
        ("convolutions", "tiled"),
    ],
)
def test_cuda_back_ends_are_right_at_any_dims(suite, back_end, dtype):
    check_suite(suite, dtype, require(back_end, target_for("cuda")), back_end)


@pytest.mark.gpu
@pytest.mark.parametrize(("suite", "back_end"), [("product", "cublaslt"), ("convolution", "cudnn")])
def test_a_lower_ranked_algorithm_is_right_too(suite, back_end):
    check_suite(suite, F32, require(back_end, target_for("cuda")), back_end, algorithm=2)


class OnDevice:
    """A kernel of two operands, with tensors that stay on the GPU."""

    def __init__(self, kernel, operands, shape):
        self.kernel, problem = kernel, kernel.traced.graph.problem
        self.result = torch.empty(shape, dtype=operands[0].dtype, device="cuda")
        values = kernel.traced.callable.arguments([torch.empty_like(each, device="cpu") for each in operands])
        self.dims = [values[name] for name in problem.dims]
        self.tensors = (*operands, self.result)
        self.workspace = torch.empty(
            kernel.library.workspace_bytes(*self.dims), dtype=torch.uint8, device="cuda"
        )

    def launch(self):
        stream = torch.cuda.current_stream().cuda_stream
        addresses = [tensor.data_ptr() for tensor in self.tensors]
        status = self.kernel.library.solve_ex(
            *addresses, *self.dims, workspace=self.workspace.data_ptr(), stream=stream
        )
        assert status == abi.Status.OK
        return self.result


CUDA_LIBRARIES = [("product", "cublas"), ("product", "cublaslt"), ("convolution", "cudnn")]
LARGE_DIMS = {"product": (2, 256, 512, 384), "convolution": (8, 64, 48, 32, 40)}


@pytest.mark.gpu
@pytest.mark.parametrize(("suite", "back_end"), CUDA_LIBRARIES)
def test_a_call_can_be_captured_and_rounds_to_tf32_only_if_allowed(suite, back_end):
    function, arguments, _ = SUITES[suite]
    examples = arguments(F32, *LARGE_DIMS[suite])
    operands = [operand.cuda() for operand in examples]
    errors = {}
    for precision in ("strict", "tf32"):
        subject = Traced(function, examples)
        subject.graph = replace(subject.graph, problem=replace(subject.graph.problem, precision=precision))
        kernel = kernel_of(subject, require(back_end, target_for("cuda")), back_end)
        call, graph = OnDevice(kernel, operands, function(*operands).shape), torch.cuda.CUDAGraph()
        call.launch()
        with torch.cuda.graph(graph):
            call.launch()
        operands[0].neg_()
        graph.replay()
        exact = function(*(operand.double() for operand in operands))
        errors[precision] = float((call.result - exact).norm() / exact.norm())
    assert errors["strict"] < 2e-6 and 2e-5 < errors["tf32"] < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("back_end", ["cudnn", "tiled"])
def test_a_convolution_may_pass_two_billion_elements(back_end):
    kernel = kernel_of(traced("convolution", F16), require(back_end, target_for("cuda")), back_end)
    x, w = (torch.randn(shape, dtype=F16, device="cuda") for shape in [(67, 8, 1024, 1023), (32, 8, 3, 2)])
    result = OnDevice(kernel, (x, w), (67, 32, 1024, 1024)).launch()
    assert result.numel() > 2**31
    for image in range(67):
        torch.testing.assert_close(result[image], convolution(x[image], w), rtol=4e-3, atol=2e-2)
