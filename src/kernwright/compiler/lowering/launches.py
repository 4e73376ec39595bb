"""Independent elementwise steps share a GPU launch: each gets its own range of the blocks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from kernwright.compiler.ir import kernel as k
from kernwright.compiler.ir.index import ONE, ZERO, Index, product
from kernwright.compiler.ir.steps import RowKernel, SideBySide, Step
from kernwright.compiler.ir.tiles import BLOCK, Variable, compare, specialised
from kernwright.compiler.lowering.gpu import alignment, either, narrow_indices
from kernwright.compiler.lowering.gpu_elementwise import Elementwise
from kernwright.compiler.lowering.gpu_space import GpuSettings
from kernwright.compiler.lowering.gpu_vectors import VECTOR_WIDTH, uniforms_of
from kernwright.compiler.lowering.knobs import Settings
from kernwright.compiler.passes.fast_math import with_fast_functions
from kernwright.problem.model import Dims

# A kernel's parameters must fit 4 KB.
_MOST_MEMBERS, _MOST_BUFFERS = 48, 256


def share_launches(
    steps: Sequence[Step],
    settings_of: Callable[[Step], Settings | None],
    serves: Callable[[RowKernel, GpuSettings], bool],
    dims: Dims,
) -> list[Step]:
    """Neighbours share a launch if the settings of the largest one serve the others."""

    def joined(members: Sequence[Step]) -> SideBySide | None:
        kernels = tuple(
            each for each in members if isinstance(each, RowKernel) and _is_plain(each, settings_of(each))
        )
        if len(kernels) < len(members) or len(kernels) > _MOST_MEMBERS or not _are_independent(kernels):
            return None
        largest = max(kernels, key=lambda kernel: kernel.row_count.at(dims))
        settings, lines = settings_of(largest), (line for kernel in kernels for line in kernel.lines)
        assert isinstance(settings, GpuSettings)
        step = SideBySide(kernels, name=largest.name, lines=tuple(dict.fromkeys(lines)))
        is_served = all(serves(kernel, settings) for kernel in kernels)
        return step if is_served and len(step.buffers) <= _MOST_BUFFERS else None

    result: list[Step] = []
    for step in steps:
        before = result[-1].members if result and isinstance(result[-1], SideBySide) else result[-1:]
        if before and (shared := joined([*before, step])):
            result[-1] = shared
        else:
            result.append(step)
    return result


def _is_plain(kernel: RowKernel, settings: Settings | None) -> bool:
    is_tuned = isinstance(settings, GpuSettings) and not settings.transposed and settings.coarsen == 1
    return is_tuned and not kernel.columns and not (getattr(settings, "peeled", 0) and len(kernel.rows) > 1)


def _are_independent(kernels: Sequence[RowKernel]) -> bool:
    """The others are known to be."""
    *others, last = kernels
    return all(
        set(last.writes).isdisjoint(other.buffers) and set(last.reads).isdisjoint(other.writes)
        for other in others
    )


def lower_side_by_side(
    step: SideBySide, settings: GpuSettings, dims: Dims, fast: Collection[str]
) -> k.Procedure:
    block = Variable("own_block")
    parts = [Elementwise(with_fast_functions(each, fast), settings, dims, block) for each in step.members]
    ends = [Variable(f"end{number}") for number in range(1, len(parts) + 1)]
    body: list[k.Statement] = [*parts[0].opening()]
    for part, start, end in zip(parts, (ZERO, *(end.index for end in ends)), ends, strict=False):
        own = (k.Define(block, BLOCK.index - start), *part.statements, k.Exit("function"))
        body += [k.Define(end, start + product(part.blocks)), k.If(compare(BLOCK, "<", end), own)]
    dividers = dict.fromkeys(size for part in parts for size in part.function("").dividers)
    function = replace(
        parts[0].function("kernel"),
        body=tuple(body),
        dividers=tuple(dividers),
        uniforms=uniforms_of(tuple(body)),
    )

    def launch(width: int, is_narrow: bool) -> k.Block:
        arguments = {VECTOR_WIDTH: ONE * width}
        total = sum((product(part.blocks) for part in parts), ZERO)
        blocks = specialised(specialised(total, function.constants), arguments)
        return (k.Launch(function, arguments, (blocks,), has_32_bit_indices=is_narrow),)

    elements: Index = sum((kernel.row_count for kernel in step.members), ZERO)
    is_narrow, tests = narrow_indices([elements, *(buffer.size for buffer in step.buffers)], dims)
    multiples = [size for part in parts for size in part.multiples]
    tests += alignment(multiples, [buffer for part in parts for buffer in part.packed], settings.vec)
    return k.Procedure(either(tests, launch(settings.vec, is_narrow), launch(1, False)))
