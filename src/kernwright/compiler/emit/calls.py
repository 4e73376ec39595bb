"""Print a step that a routine of a header does whole: state the shape, and call it.

A back end NAME is the function `kw::NAME_product` or `kw::NAME_convolution`, which returns a status. If it
needs scratch, the function of that name with `_scratch` gives the size.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kernwright.compiler.emit.code import Code, Lines, call, infix
from kernwright.compiler.emit.cpu import CpuPrinter, finished
from kernwright.compiler.emit.indices import IndexPrinter
from kernwright.compiler.emit.routine import Context, Routine, Usage, element_type
from kernwright.compiler.emit.shapes import convolution_shape, fused_shape, product_shape
from kernwright.compiler.ir.graph import Matmul
from kernwright.compiler.ir.kernel import Call, Procedure
from kernwright.compiler.ir.steps import Contraction, CountingSort, Selecting, Sorting
from kernwright.compiler.ir.tile_matmul import TileMatmul, strided
from kernwright.compiler.ir.tiles import span


@dataclass(frozen=True)
class _BackEnd:
    """`scratch` lists the operations that need some."""

    preludes: tuple[str, ...]
    includes: tuple[str, ...] = ()
    scratch: tuple[str, ...] = ("product", "convolution")


_THREADS, _CUDA = "contraction_threads.h", "cuda_libraries.h"
_TILED_CPU = _BackEnd((_THREADS, "tiled_cpu.h", "tiled_cpu_convolution.h", "winograd_cpu.h"))
_ON_CPU = {
    "tiled": _TILED_CPU,
    "winograd": _TILED_CPU,
    "dots": _BackEnd((_THREADS, "tiled_cpu.h", "dots_product.h")),
    "onednn": _BackEnd(
        (_THREADS, "onednn_calls.h"), ("map", "memory", "vector", "oneapi/dnnl/dnnl.h"), ("convolution",)
    ),
    "openblas": _BackEnd((_THREADS, "openblas_product.h"), ("mutex", "cblas.h"), ()),
}
_ON_GPU = {
    "tiled": _BackEnd(("tiled_gpu.h",), scratch=()),
    "winograd": _BackEnd(("tiled_gpu.h", "winograd_gpu.h")),
    "cublas": _BackEnd((_CUDA,), ("map", "mutex", "cublas_v2.h")),
    "cublaslt": _BackEnd((_CUDA,), ("map", "mutex", "cublasLt.h")),
    "cudnn": _BackEnd((_CUDA, "cudnn_convolution.h"), ("list", "map", "mutex", "vector", "cudnn.h")),
    "rocblas": _BackEnd(("rocblas_product.h",), ("map", "mutex", "rocblas/rocblas.h")),
}


def contraction_routine(context: Context, step: Contraction, routine: Call) -> Routine:
    node, is_gpu, inner = step.node, context.dialect.is_gpu, Usage(context.inner)
    back_end, sizes = (_ON_GPU if is_gpu else _ON_CPU)[routine.back_end], IndexPrinter(inner)
    operation = "product" if isinstance(node, Matmul) else "convolution"
    function = f"kw::{routine.back_end}_{operation}"
    knobs, shape_of = context.device_name(step, "knobs"), context.device_name(step, "shape")

    fields = product_shape(sizes, step) if isinstance(node, Matmul) else convolution_shape(sizes, node)
    dims, before = context.parameters(step, inner.used), Lines()
    element = [element_type(node.operand_type)] * (routine.options != "PatchTiling")
    before.add(
        f"using {knobs} = kw::{routine.options}<{', '.join([*element, *_named(routine.values)])}>;", ""
    )
    with before.block(f"static kw::{operation.title()} {shape_of}({', '.join(dims.values())})"):
        before.add(
            f"return {{{fields[0]}", *(f"        {line}" for line in fields[1:-1]), f"        {fields[-1]}}};"
        )

    shape, has_scratch = call(shape_of, *dims), operation in back_end.scratch
    arguments = [shape]
    for operand in (step.left, step.right):
        buffer = Code(inner[operand.buffer.name])
        arguments.append(buffer if operand.start == 0 else infix(buffer, "+", sizes.code(operand.start)))
    rest = [inner[step.result.name], *["scratch"] * has_scratch, *["stream"] * is_gpu]
    instance = f"{function}<{', '.join([knobs, *_named(routine.flags)])}>"
    printed = context.host_function(
        step,
        f"return {call(instance, *arguments, *rest)};",
        {*inner.used, *rest},
        before=[str(before)],
        can_fail=True,
        scratch_bytes=f"{function}_scratch<{knobs}>({shape})" if has_scratch else None,
    )
    includes = ("algorithm", "cstring", *back_end.includes)
    return replace(printed, includes=includes, preludes=("contraction.h", *back_end.preludes))


def fused_routine(context: Context, step: TileMatmul, procedure: Procedure, routine: Call) -> Routine:
    """A CPU's tiled product, which calls an epilogue, and may call a prologue."""
    host, epilogue = CpuPrinter(context, step, procedure, procedure.body), routine.epilogue
    left, *rights = (strided(factor.parts[0], (*step.axes, step.k)) for factor in step.factors)
    assert epilogue and left and (routine.prologue or all(rights))
    knobs, sums, before = context.device_name(step, "knobs"), host.array_type(epilogue.tiles[0]), Lines()
    before.add(
        f"using {knobs} = kw::Tiling<{', '.join([element_type(step.dtype), *_named(routine.values)])}>;"
    )
    host.definitions.append(str(before))
    shapes = ", ".join(fused_shape(host.indices, step, left, right) for right in rights)
    names = context.names(step)
    shape, b, finish = map(names.fresh, ("shapes", "rights", "finish"))
    host.code.add(f"const kw::Product {shape}[] = {{{shapes}}};")
    if routine.prologue:
        host.code.add(f"const auto {b} = [&](auto&&... block) {{ {host.call_of(routine.prologue)}; }};")
    else:
        starts = (str(host.address(span(each.buffer, each.start))) for each in rights if each)
        host.code.add(f"const {element_type(step.dtype)}* const {b}[] = {{{', '.join(starts)}}};")
    host.code.add(f"const auto {finish} = [&](const auto&... block) {{ {host.call_of(epilogue)}; }};")
    function = f"kw::fused_product<{', '.join([knobs, sums, *_named(routine.flags)])}>"
    a = str(host.address(span(left.buffer, left.start)))
    host.code.add(f"{call(function, shape, a, b, 'scratch', finish)};")
    host.used.add("scratch")
    return replace(
        finished(host),
        scratch_bytes=f"kw::fused_product_scratch<{knobs}, {sums}>()",
        includes=("algorithm", "cstring"),
        preludes=("contraction.h", *_TILED_CPU.preludes),
    )


def sorting_routine(context: Context, step: Sorting, routine: Call) -> Routine:
    inner, is_gpu = Usage(context.inner), context.dialect.is_gpu
    sizes = list(map(IndexPrinter(inner).code, (step.rows, step.length, step.count)))
    if isinstance(step, CountingSort):
        given = inner[step.keys.name], inner[step.result.name], *sizes[1:], "scratch", "stream"
        body, needed = f"return {call('kw::group_keys', *given)};", call("kw::group_scratch_bytes", sizes[2])
        return context.host_function(
            step, body, {*inner.used, "scratch"}, can_fail=True, scratch_bytes=str(needed)
        )
    keys, result, last = inner[step.keys.name], inner[step.result.name], ["scratch", *["stream"] * is_gpu]
    order, key_type = _named(routine.flags)[0], element_type(step.keys.dtype)
    if isinstance(step, Selecting):
        weights = inner[step.weights.name] if step.weights else "nullptr"
        fields = [
            keys,
            weights,
            inner[step.thresholds.name],
            *sizes[:2],
            *_named({"or_equal": step.or_equal}),
        ]
        body = f"using Rows = kw::WeightedRows<{order}, {key_type}>;\n"
        body += f"const Rows given = {{{', '.join(map(str, fields))}}};\n"
        body += f"{'return ' * is_gpu}{call('kw::find_crossings', 'given', result, *last)};"
        scratch = call("kw::crossing_scratch_bytes", *sizes[:2])
    else:
        body = f"{'return ' * is_gpu}{call(f'kw::sort_rows<{order}>', keys, result, *sizes, *last)};"
        scratch = call(f"kw::sort_scratch_bytes<{key_type}>", *sizes)
    return context.host_function(
        step, body, {*inner.used, "scratch"}, can_fail=is_gpu, scratch_bytes=str(scratch)
    )


def _named(values: Mapping[str, int]) -> list[str]:
    return [f"/*{name}=*/{str(value).lower()}" for name, value in values.items()]
