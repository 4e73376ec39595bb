"""Quantized products: each spelling is fused, and each kernel gives what eager PyTorch gives."""

import re

import pytest
import quantized_cases as q
import torch
from compiling import Traced, target_for
from tensor_cores import assert_clean_under_nvcc, choosing

from kernwright.build.triton import checked_triton
from kernwright.compiler.ir.steps import Contraction
from kernwright.compiler.lowering.matmul import patches_of
from kernwright.compiler.lowering.plan import make_plan
from kernwright.grouping import grouped_matmul
from kernwright.judge import Judge

NEEDS_ARM = pytest.mark.needs("aarch64-linux-gnu-g++", "qemu-aarch64")
CAMPAIGN = pytest.mark.skipif("not config.getoption('campaign')", reason="--campaign 1 runs it")


def named(functions):
    return pytest.mark.parametrize("function", functions, ids=lambda function: function.__name__)


def traced(function, *sizes, kind="cpu"):
    torch.manual_seed(0)
    return Traced(function, q.CASES[function](*sizes), kind)


def on_gpu(function, back_end, *sizes):
    """`back_end` may be a chip, which then has its default."""
    is_chip = back_end.startswith(("gfx", "sm_"))
    own = traced(function, *sizes, kind="hip" if back_end.startswith("gfx") else "cuda")
    choose, arch = (None, back_end) if is_chip else (choosing(back_end), None)
    return own.kernel(f"{own.kind}-tuned", arch, choose, rewrites=True)


def verdict_on_cpu(kernel, folder, depth):
    (source := folder / "best.cpp").write_text(kernel.source)
    with Judge(kernel.traced.graph.problem, kernel.target) as judge:
        return judge.check(source, depth)


@named(q.WEIGHTS)
def test_weights_are_read_once_in_wide_loads(function):
    plan = make_plan(traced(function, 4096, 2048, 128, kind="cuda").graph, target_for("cuda", "sm_90a"))
    program = plan.program_for(plan.default_schedule())
    (step,) = program.steps
    patches = patches_of(step, program.problem.dims).values()
    assert len(patches) == len(step.rights)
    assert all(len(patch.vectors) <= patch.lines * patch.depth / 6 for patch in patches)
    assert all(patch.instructions < 6 for patch in patches)


@pytest.mark.parametrize(
    ("function", "back_end", "sizes"),
    [
        (q.rows_of_int32, "thin", (1, 40, 256)),
        (q.scaled_mm, "thin", (9, 48, 144)),
        (q.gptq, "wgmma", (70, 72, 384)),
        (q.int_mm, "wgmma", (70, 72, 144)),
        (q.int32_product, "sm_80", (70, 72, 144)),
        (q.fp8_in_blocks, "wgmma", (70, 128, 256)),
    ],
    ids=lambda each: getattr(each, "__name__", None),
)
@pytest.mark.sampled
def test_tensor_cores(function, back_end, sizes):
    kernel = on_gpu(function, back_end, *sizes)
    kernel.check(*kernel.traced.examples)
    if back_end == "thin":
        kernel.check(*kernel.traced.examples, misaligned=True)


def test_few_tokens_of_each_expert_read_its_weights_packed():
    def experts(x, codes, s, ends):
        w = torch.stack((codes & 15, codes >> 4), -1).flatten(2).to(x.dtype) - 8
        return grouped_matmul(x, (w * s[..., None]).mT, ends)

    torch.manual_seed(0)
    arguments = q.tokens(14, 320), q.u8(3, 40, 160), q.scales(3, 40), torch.tensor([11, 11, 14]).int()
    kernel = Traced(experts, arguments, "cuda").kernel("cuda-tuned")
    assert ".load_once(" in kernel.source
    kernel.check(*arguments)


def test_a_few_tokens_of_float32_read_the_weights_packed():
    torch.manual_seed(0)
    given = q.CASES[q.rows_of_int32](5, 40, 384)
    arguments = tuple(each.float() if each.is_floating_point() else each for each in given)
    kernel = Traced(q.rows_of_int32, arguments, "cuda").kernel("cuda-tuned")
    assert re.findall(r"static (?:int|void) (run_\w+)", kernel.source) == ["run_matmul"]
    kernel.check(*arguments)
    kernel.check(*arguments, misaligned=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tables_are_looked_up_in_registers(dtype):
    def products(x, w, s):
        """Signs that a square drops, a table with no symmetry, and codes that are signed."""
        signed = torch.stack((w.view(torch.int8) >> 4, w.view(torch.int8) << 4 >> 4), -1).flatten(1)
        fp4, nf4 = q.looked_up(q.FP4, w), torch.tensor(q.NF4)[signed.long() + 8]
        return tuple(x @ each.to(dtype).t() for each in (fp4 * s, fp4 * fp4 * s, nf4 * s))

    torch.manual_seed(0)
    arguments = torch.eye(128, dtype=dtype)[::3], q.u8(48, 64), q.floats(48, 1)
    kernel = Traced(products, arguments, "cuda").kernel("cuda-tuned", None, choosing("thin"))
    assert len(re.findall(r"\[patch\]\[0\] = kw::joined_planes", kernel.source)) == 3
    assert all(map(torch.equal, kernel(*arguments), products(*arguments)))


@CAMPAIGN
@named(q.WEIGHTS | q.BYTES)
@pytest.mark.parametrize("back_end", ["thin", "wgmma", "mma", "sm_80", "gfx90a"])
def test_the_judge_passes_every_spelling_on_every_gpu(function, back_end, tmp_path):
    kernel = on_gpu(function, back_end, 5 if back_end == "thin" else 130, 128, 256)
    (source := tmp_path / f"best{kernel.target.suffix}").write_text(kernel.source)
    with Judge(kernel.traced.graph.problem, kernel.target) as judge:
        verdict = judge.check(source)
    assert verdict.checked and verdict.failure is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "tokens"),
    [(q.rows_of_int32, 5), (q.scaled_mm, 300), (q.gptq, 300), (q.int_mm, 300), (q.fp8_in_blocks, 300)],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_the_default_passes_the_judge_on_a_device(function, tokens, tmp_path):
    kernel = traced(function, tokens, 512, 1024, kind="cuda").kernel("cuda-tuned", rewrites=True)
    (source := tmp_path / "best.cu").write_text(kernel.source)
    with Judge(kernel.traced.graph.problem, kernel.target) as judge:
        verdict = judge.check(source, "quick")
    assert verdict.checked and verdict.failure is None


@CAMPAIGN
@pytest.mark.needs("nvcc")
def test_nvcc_neither_spills_nor_serializes(tmp_path):
    assert_clean_under_nvcc(on_gpu(q.fp8_in_blocks, "sm_90a", 4096, 2048, 256).source, "sm_90a", tmp_path)


def test_sums_of_fp8_stay_in_float32_unless_their_result_is_rounded():
    def operand_type(function):
        graph = Traced(function, (q.fp8(64, 256), q.fp8(64, 256)), "cuda").graph
        steps = make_plan(graph, target_for("cuda", "sm_90a"), rewrites=True).program.steps
        return next(step.node.operand_type for step in steps if isinstance(step, Contraction))

    assert operand_type(lambda a, b: (a.float() @ b.float().T).half()).is_fp8
    assert not operand_type(lambda a, b: a.float() @ b.float().T).is_fp8


def decodes(a, b, c, d, e, f):
    functions = [*q.DECODES, q.mxfp4, q.high_nibble_first]
    return tuple(function(*each) for function, each in zip(functions, (a, b, c, d, e, f), strict=True))


@pytest.mark.parametrize("arch", ["avx2", pytest.param("native", marks=CAMPAIGN)])
def test_decoding_on_a_cpu(arch):
    if target_for("cpu", arch).execution != "native":
        pytest.skip("it needs x86")
    torch.manual_seed(0)
    sizes = [1003, 32 * 19, 32 * 21, 128 * 17, 64, 256]
    makers = [q.CASES[each] for each in (*q.DECODES, q.mxfp4, q.high_nibble_first)]
    arguments = [make(1, 5 + 2 * n, k) for n, (make, k) in enumerate(zip(makers, sizes, strict=True))]
    for each in arguments[0][:2]:  # These would saturate pairs of int16.
        each[..., :500] = -128
    kernel = Traced(decodes, tuple(arguments)).kernel("cpu-tuned", arch, rewrites=True)
    assert kernel.source.count("kw::sums_of_bytes<") == 4 and "kw::from_lanes" not in kernel.source
    assert "kw::look_up<16>(decoded" in kernel.source
    kernel.check(*arguments, misaligned=True)
    kernel.check(q.CASES[q.int8_gemv](1, 5, 3), *arguments[1:])


@pytest.mark.parametrize(
    "arch", ["native", pytest.param("avx2", marks=CAMPAIGN), pytest.param("neoverse-v1", marks=NEEDS_ARM)]
)
def test_products_of_int8_and_bf16_on_a_cpu(arch, tmp_path):
    def products(a, b, c, x, y):
        return torch._int_mm(a, b.t()), a.int() @ c.int(), x @ y

    torch.manual_seed(0)
    arguments = q.i8(13, 1603), q.i8(70, 1603), q.i8(1603, 37), q.tokens(11, 45), q.tokens(45, 19)
    kernel = Traced(products, arguments).kernel("cpu-tuned", arch)
    assert kernel.source.count("kw::dots_product<") == 2 + ("bf16" in kernel.target.hardware.dot_products)
    verdict = verdict_on_cpu(kernel, tmp_path, "quick")
    assert verdict.checked and verdict.failure is None


@pytest.mark.parametrize(
    ("function", "depth"),
    [(q.signed_by_slices, 422), *(pytest.param(each, 512, marks=CAMPAIGN) for each in q.WEIGHTS)],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_many_tokens_decode_into_panels_on_a_cpu(function, depth):
    kernel = traced(function, 9, 72, depth).kernel("cpu-tuned", rewrites=True)
    assert re.findall(r"static (?:int|void) (run_\w+)", kernel.source) == ["run_matmul"]
    kernel.check(*kernel.traced.examples, misaligned=True)


@NEEDS_ARM
def test_an_instruction_is_used_where_the_chip_has_it_and_named_where_not(tmp_path):
    own = traced(q.q4_0_by_q8_0, 1, 9, 32 * 7)
    kernel = own.kernel("cpu-tuned", "graviton2")
    assert verdict_on_cpu(kernel, tmp_path, "quick").failure is None
    always = kernel.source.replace("defined(__ARM_FEATURE_DOTPROD)", "1")
    kernel.source = f'#pragma GCC target("arch=armv8.2-a+dotprod")\n{always}'
    kernel.target = target_for("cpu", "neon")
    failure = verdict_on_cpu(kernel, tmp_path, "quick").failure
    assert failure.code == "missing_feature" and re.search("dotprod.*sdot.*neoverse-n1", failure.message)


@pytest.mark.parametrize(
    ("arch", "kinds"),
    [
        ("armv8-a", ()),
        ("armv8.2-a+dotprod", ("int8",)),
        ("armv8.4-a+bf16", ("int8", "bf16")),
        ("armv8.6-a+i8mm", ("int8", "i8mm", "bf16")),
        ("armv9-a", ("int8",)),
        ("graviton4", ("int8", "i8mm", "bf16")),
    ],
)
def test_arm_chips_and_feature_strings(arch, kinds):
    assert target_for("cpu", arch).hardware.dot_products == kinds


def test_a_product_with_packed_weights_in_triton():
    pytest.importorskip("triton")
    plan = make_plan(traced(q.nvfp4, 20, 40, 32).graph, target_for("cpu"))
    kernel = checked_triton(plan, plan.default_schedule(), lambda _: None)
    assert kernel.text.count("tl.dot(") == 1 and "torch.empty" not in kernel.text
    assert kernel.verdict.checked and kernel.verdict.failure is None
