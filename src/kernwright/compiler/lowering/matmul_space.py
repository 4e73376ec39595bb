"""The knobs of a matmul on tensor cores, and the cost model that picks a tile or a library.

Costs are in cycles of one multiprocessor. Hopper's figures were measured; the others are assumed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernwright.compiler.ir import atoms
from kernwright.compiler.ir.graph import Contract
from kernwright.compiler.ir.hopper import PANEL_BYTES, WGMMA_ROWS
from kernwright.compiler.ir.index import Index, product
from kernwright.compiler.ir.scalar import Apply, Load, cost_of, find
from kernwright.compiler.ir.steps import Contraction, Step
from kernwright.compiler.ir.tile_matmul import TileMatmul
from kernwright.compiler.lowering.contraction_space import BACK_ENDS, TENSOR_CORES, ContractionSettings
from kernwright.compiler.lowering.contraction_space_gpu import GpuContractionSpace
from kernwright.compiler.lowering.knobs import Settings, powers_of_two
from kernwright.compiler.lowering.matmul_hopper import CONSUMERS, stages_that_fit, sums_of_a_thread
from kernwright.compiler.lowering.matmul_multistage import stages_of, warp_tile
from kernwright.compiler.passes.epilogues import Joining, NewName, with_epilogue
from kernwright.compiler.passes.operands import (
    Packing,
    has_prologue,
    is_direct,
    with_prologues,
    with_split_sum,
)
from kernwright.dtypes import DType
from kernwright.machine import Gpu, Target

# Rows, columns and ping-pong, with the share of the tensor cores' peak that long sums reach.
_WGMMA_TILES = {
    (128, 256, 0): 0.80,
    (256, 128, 0): 0.79,
    (192, 128, 1): 0.74,
    (128, 128, 1): 0.69,
    (128, 128, 0): 0.70,
    (64, 256, 1): 0.63,
    (64, 128, 1): 0.60,
    (128, 64, 1): 0.50,
    (128, 64, 0): 0.50,
    (64, 64, 1): 0.40,
}
# Rows, columns, and a thread's own of each.
_MMA_TILES = {
    (128, 128, 8, 16): 0.68,
    (128, 128, 4, 16): 0.60,
    (64, 128, 4, 16): 0.54,
    (128, 64, 4, 8): 0.48,
    (64, 128, 2, 16): 0.47,
    (64, 64, 4, 8): 0.46,
}
_AMD_TILES = {(128, 128, 4, 16): 0.5, (64, 128, 2, 16): 0.45, (64, 64, 2, 16): 0.4, (64, 64, 1, 16): 0.35}
_LIBRARY_SHARE = 0.79
# TF32 comes this much nearer to its peak than halves do.
_TF32_SHARE = 1.14
# The library's TF32 kernels lose this much where their large tiles cannot fill the GPU.
_FEW_TF32_TILES = 0.5
# For each multiprocessor and cycle.
_MEMORY_BYTES, _L2_BYTES, _LANES = 12, 64, 128
LAUNCH, LATENCY = 3000, 1200
# A step's products wait for each other, however small they are. TMA is slow to fill a row with zeros.
_SHORTEST_STEP, _MISSING_ROW = 320, 7
# A prologue's cycles for each line that it transposes, and to find a new tile and wait for its first loads.
_SCATTERED_LINE, _PROLOGUE_START = 100, 5000
# Where memory hides the products, a tile that is half empty still loses to one that fits.
_OVERHANG = 0.05
# Of the products' time and the memory's, this share of the shorter is not hidden by the longer.
_EXPOSED = 0.2
# Where memory is the bound, our stores take this much longer than the library's.
_SLOWER_STORES = 0.05
_NARROWEST, _MOST_SUMS, _MOST_SPLITS = 32, 192, 256


def atom_for(target: Target, dtype: DType) -> atoms.MmaAtom | None:
    """The instruction of the `mma` back end."""
    assert isinstance(target.hardware, Gpu)
    if target.kind == "cuda" and dtype.size == 1:
        atom = atoms.mma_of_bytes(dtype)
        return atom if dtype in atom.operands and target.hardware.capability >= atom.capability else None
    if target.kind == "cuda":
        has_it = target.hardware.capability >= atoms.MMA_16_8_16.capability
        return atoms.MMA_16_8_16 if has_it and (dtype.is_half or dtype is DType.F32) else None
    if re.match("gfx(90a|94.|950)", target.arch):
        return atoms.MFMA_16_16_16 if dtype.is_half else None
    has_dot = re.match("gfx(906|908|92.|93.|101[12]|103.|11..|12..)", target.arch) and dtype is DType.F16
    return atoms.packed_dot(target.hardware.warp_size) if has_dot else None


def parts_of(dtype: DType, settings: ContractionSettings) -> int:
    return max(settings.halves, 1) if dtype is DType.F32 else 1


def _cluster_factor(settings: ContractionSettings, steps: int) -> float:
    """A cluster's blocks wait for each other's stages, which costs more than it saves in a very short sum."""
    return 1 if settings.cluster == 1 else 0.995 if steps > 2 else 1.2


def _overlapped(products: float, memory: float) -> float:
    return max(products, memory) + _EXPOSED * min(products, memory)


def tile_matmul(steps: Sequence[Step], name: str) -> TileMatmul:
    return next(step for step in steps if isinstance(step, TileMatmul) and step.name == name)


@dataclass(frozen=True)
class TensorCoreSpace(GpuContractionSpace):
    """`step` is the matmul among the `steps`."""

    steps: tuple[Step, ...]
    step: Contraction

    @staticmethod
    def serves(node: Contract, target: Target) -> bool:
        return atom_for(target, node.operand_type) is not None and node.dtype.size > 1

    @cached_property
    def atom(self) -> atoms.MmaAtom:
        atom = atom_for(self.target, self.node.operand_type)
        assert atom
        return atom

    def generated(
        self, steps: Sequence[Step], settings: ContractionSettings, new_name: NewName
    ) -> list[Step]:
        dims, is_hopper = self.dims, settings.back_end == "wgmma"
        width = settings.columns if is_hopper else warp_tile(self.atom, settings)[1]
        # Boxes of a transposed operand are 64 lines wide.
        most_products = width // (64 if is_hopper else _NARROWEST)
        joining = Joining(dims, new_name, width, most_products, settings.splits == 1)
        joined = self.join(steps, joining)
        step = tile_matmul(joined, self.step.name)
        if settings.prologue:
            joined, step = self.inlined(joined, step)
        packing = Packing(step, dims, new_name, [])
        if settings.halves:
            packed = packing.in_halves(settings.halves)
        else:
            packed = packing.aligned() if self.atom.capability else step
        own = with_split_sum(packed, settings.splits, dims, new_name) if settings.splits > 1 else [packed]
        return [each for old in joined for each in ([*packing.steps, *own] if old is step else [old])]

    def join(self, steps: Sequence[Step], joining: Joining) -> list[Step]:
        return with_epilogue(steps, self.step, joining)

    def inlined(self, steps: Sequence[Step], step: TileMatmul) -> tuple[list[Step], TileMatmul]:
        return with_prologues(steps, step)

    def prologue_cycles(self, settings: ContractionSettings) -> float:
        """Of one stage. Operands that lie across the sum are loaded an element at a time."""
        step = self.inlined_matmul
        loads = [
            (step.line_of(factor), load)
            for factor in step.factors
            for load in find(Load, factor.parts)
            if {step.line_of(factor), step.k} <= load.axes
        ]
        if step.dtype is DType.F32 and any(load.offset.stride(line) == 1 for line, load in loads):
            return _SCATTERED_LINE * (settings.rows + settings.columns)
        stages = -(-self.sizes[3] * step.dtype.size // PANEL_BYTES)
        return LATENCY * 1.5 * max(len(loads) - 2, 1) + _PROLOGUE_START / stages

    @cached_property
    def inlined_matmul(self) -> TileMatmul:
        return self.inlined(self.joined, self.fused)[1]

    def joining(self, new_name: NewName) -> Joining:
        """The most that any settings let join."""
        return Joining(self.dims, new_name, 128, 2, True)

    @cached_property
    def joined(self) -> list[Step]:
        return self.join(self.steps, self.joining(lambda name: f"@{name}"))

    @cached_property
    def fused(self) -> TileMatmul:
        return tile_matmul(self.joined, self.step.name)

    @property
    def is_hopper(self) -> bool:
        return self.target.arch == "sm_90a" and self.target.kind == "cuda"

    def ranking(self) -> Sequence[str]:
        others, own = super().ranking(), ["wgmma"] * self.is_hopper + ["mma"]
        libraries = [name for name in others if name in self.installed]
        best = self.cycles(self.tiles(own[0])[0])
        if libraries and (not self.atom.capability or best >= self.library_cycles(_LIBRARY_SHARE)):
            return [*libraries, *own, "tiled"]
        if (
            not libraries
            and self.node.operand_type is DType.F32
            and best >= self.library_cycles(0.5, fma=True)
        ):
            return ["tiled", *own]
        return [own[0], *libraries, *own[1:], "tiled"]

    def tile_choices(self, back_end: str) -> Mapping[str, tuple[int, ...]]:
        if back_end not in TENSOR_CORES:
            return super().tile_choices(back_end)
        fused, is_hopper = self.fused, back_end == "wgmma"
        halves: tuple[int, ...] = (0,)
        if fused.dtype is DType.F32:
            halves = (2,) if not self.allows_tf32 else (0, 1) if is_hopper else (1,)
        has_prologues = any(has_prologue(self.joined, fused, factor) for factor in fused.factors)
        common = {
            "splits": powers_of_two(1, min(_MOST_SPLITS, max(fused.k.extent.at(self.dims) // 256, 1))),
            "prologue": (0, 1) if has_prologues and 0 in halves else (0,),
            "halves": halves,
        }
        if is_hopper:
            tile = {
                "rows": (64, 128, 192, 256),
                "columns": (64, 128, 256),
                "ping_pong": (0, 1),
                "cluster": (1, 2),
            }
            return common | tile
        return common | {
            "rows": (64, 128),
            "columns": (64, 128),
            "own_rows": (1, 2, 4, 8),
            "own_columns": (8, 16, 32),
        }

    def is_valid(self, settings: ContractionSettings) -> bool:
        if settings.back_end not in TENSOR_CORES:
            return super().is_valid(settings)
        choices = self.tile_choices(settings.back_end)
        return (
            settings.library in self.back_ends
            and all(getattr(settings, name) in choices[name] for name in choices)
            and self.fits(settings)
        )

    def fits(self, settings: ContractionSettings) -> bool:
        parts = parts_of(self.node.operand_type, settings)
        if settings.prologue and settings.halves:
            return False
        if settings.back_end == "wgmma":
            # Reductions, operands and sums that are computed again need registers too.
            is_tight = parts == 1 and (
                settings.halves or self.fused.partials or find(Load, self.fused.epilogue)
            )
            most = 128 if is_tight and not self.node.operand_type.is_fp8 else _MOST_SUMS
            is_whole = settings.rows % (WGMMA_ROWS * (1 if settings.ping_pong else CONSUMERS)) == 0
            return (
                is_whole
                and sums_of_a_thread(settings, parts, self.node.operand_type) <= most
                and stages_that_fit(self.fused, settings, parts) >= 3
            )
        (height, width), sums = warp_tile(self.atom, settings), settings.own_rows * settings.own_columns
        threads = settings.rows * settings.columns // sums
        return (
            height % 16 == 0
            and settings.rows % height == 0 == settings.columns % width
            and width >= _NARROWEST
            and 64 <= threads <= 256
            and sums <= (128, 64, 32)[settings.halves]
            and stages_of(self.atom, settings, parts) >= 2
        )

    def shares(self, back_end: str) -> dict[ContractionSettings, float]:
        start = ContractionSettings(BACK_ENDS.index(back_end))
        if back_end == "wgmma":
            return {
                start.changed(rows=r, columns=c, ping_pong=p): share
                for (r, c, p), share in _WGMMA_TILES.items()
            }
        known = _MMA_TILES if self.atom.capability else _AMD_TILES
        wider = 64 // self.atom.lanes if not self.atom.capability else 1
        return {
            start.changed(rows=r, columns=c, own_rows=down, own_columns=across * wider): share
            for (r, c, down, across), share in known.items()
        }

    @cached_property
    def ranked(self) -> dict[str, list[ContractionSettings]]:
        return {}

    def tiles(self, back_end: str = "tiled") -> list[ContractionSettings]:
        if back_end not in TENSOR_CORES:
            return super().tiles(back_end)
        if back_end not in self.ranked:
            choices = self.tile_choices(back_end)
            variants = (
                min(
                    (
                        tile.changed(halves=halves, splits=splits, prologue=prologue, cluster=cluster)
                        for splits in choices["splits"]
                        for prologue in choices["prologue"][: 1 if halves else 2]
                        for cluster in choices.get("cluster", (1,))
                    ),
                    key=self.cycles,
                )
                for tile in self.shares(back_end)
                for halves in choices["halves"]
            )
            self.ranked[back_end] = sorted(filter(self.fits, variants), key=self.cycles)
        return self.ranked[back_end]

    def alternatives(self, settings: ContractionSettings) -> Iterator[Settings]:
        yield from super().alternatives(settings)
        if settings.back_end in TENSOR_CORES:
            yield from self.tiles(settings.back_end)[3:6]

    def bytes_of(self, steps: Sequence[Step]) -> int:
        return sum(
            b.size.at(self.dims) * b.dtype.size for s in steps for b in (*dict.fromkeys(s.reads), *s.writes)
        )

    def moving(self, size: float) -> float:
        return size / (_MEMORY_BYTES * self.gpu.multiprocessors)

    @cached_property
    def operand_bytes(self) -> list[int]:
        fused = self.fused
        own = (product(a.extent for a in f.parts[0].axes) for f in fused.factors)
        return [size.at(self.dims) * fused.dtype.size for size in own]

    @cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, the rows, the columns of all products, and the depth."""
        fused = self.fused
        sizes = (
            product(axis.extent for axis in fused.batch),
            fused.m.extent,
            fused.n.extent * len(fused.rights),
            fused.k.extent,
        )
        count, rows, columns, depth = (max(size.at(self.dims), 1) for size in sizes)
        return count, rows, columns, depth

    @cached_property
    def element_instructions(self) -> float:
        """Of the epilogue, for each sum."""
        fused = self.fused
        own = [e for e in fused.epilogue if {fused.m, fused.n} <= e.axes]
        work = sum(cost_of(e.op) if isinstance(e, Apply) else 3 for e in own if isinstance(e, Apply | Load))
        return 3 + (work + 5 * len(fused.partials)) / len(fused.rights)

    @cached_property
    def unfused_cycles(self) -> float:
        """What the steps that can join the matmul cost when they do not."""
        names = {step.name for step in self.joined}
        apart = [step for step in self.steps if step.name not in names and not isinstance(step, Contraction)]
        merges = [step for step in self.joined if step.name.startswith("@")]
        saved = self.bytes_of(apart) - self.bytes_of(merges)
        return max(self.moving(saved), 0) + LAUNCH * (len(apart) - len(merges))

    @cached_property
    def fused_bytes(self) -> int:
        return self.bytes_of([self.fused])

    @cached_property
    def operand_states(self) -> list[tuple[bool, bool]]:
        """Whether each can be copied as it lies, and whether an elementwise step makes it."""
        fused = self.fused
        return [(is_direct(fused, f, self.dims), has_prologue(self.joined, fused, f)) for f in fused.factors]

    def cycles(self, settings: ContractionSettings) -> float:
        (count, rows, columns, depth), multiprocessors = self.sizes, self.gpu.multiprocessors
        is_hopper, parts = settings.back_end == "wgmma", parts_of(self.node.operand_type, settings)
        plain = settings.changed(halves=0, splits=1, prologue=0, cluster=1)
        share = self.shares(settings.back_end).get(plain, 0.4) * (
            0.6 if self.is_hopper and not is_hopper else 1
        )
        share *= _TF32_SHARE if self.node.operand_type is DType.F32 and not settings.halves else 1
        tiles = count * settings.splits * -(-rows // (settings.rows * settings.cluster)) * settings.cluster
        tiles *= -(-columns // settings.columns)
        element_bytes = 2 if settings.halves else self.node.operand_type.size
        steps = -(-depth * element_bytes // (PANEL_BYTES * settings.splits))
        products = settings.rows * settings.columns * PANEL_BYTES / self.half_flops * (2 * parts - 1) / share
        loaded = (settings.rows + settings.columns / settings.cluster) * PANEL_BYTES * parts
        step = max(products, loaded / _L2_BYTES)
        shortest = max(_SHORTEST_STEP, _MISSING_ROW * (settings.rows - rows) * is_hopper)
        step = max(step * (0.9 if parts > 1 else 1), shortest) * _cluster_factor(settings, steps)
        before = 0.0
        operands = zip(self.fused.factors, self.operand_bytes, self.operand_states, strict=True)
        for factor, size, (direct, is_made) in operands:
            if settings.halves:
                # Lines that lie across memory are read twice: for their largest element, and to be split.
                reads = 1 if factor.is_k_major else 2
                before += self.moving(size * (reads + settings.halves / 2)) + reads * LAUNCH
            elif settings.prologue and is_made:
                before, step = (
                    before - self.moving(2 * size) - LAUNCH,
                    max(step, self.prologue_cycles(settings)),
                )
            elif not direct and self.atom.capability:
                before += self.moving(3 * size) + LAUNCH
        instructions = (3 if settings.splits > 1 else self.element_instructions) + 6 * bool(settings.halves)
        epilogue, main = settings.rows * settings.columns * instructions / _LANES, steps * step
        waves = -(-tiles // multiprocessors)
        if settings.ping_pong:
            total = waves * max(main, (main + 2.4 * epilogue + LATENCY) / 2) + 2.4 * epilogue
        else:
            total = waves * (main + 1.3 * epilogue + LATENCY / 2)
        after, written = 0.0, sum(b.size.at(self.dims) * b.dtype.size for b in self.fused.writes)
        if settings.splits > 1:
            after = self.moving(4 * count * rows * columns * (settings.splits + 1)) + LAUNCH
            after += self.unfused_cycles * bool(self.fused.partials or self.fused.picks)
        sides = (settings.rows * settings.cluster, rows), (settings.columns, columns)
        return (
            before
            + total * _OVERHANG * sum(tile >= 2 * max(size, WGMMA_ROWS) for tile, size in sides)
            + _overlapped(total, self.moving(self.fused_bytes + _SLOWER_STORES * written))
            + LATENCY
            + LAUNCH
            + after
        )

    @property
    def half_flops(self) -> int:
        """The peak of one multiprocessor in a cycle."""
        return {80: 2048, 90: 4096}.get(
            self.gpu.capability, 8192 if self.gpu.capability in (100, 103) else 1024
        )

    def library_cycles(self, share: float, fma: bool = False) -> float:
        """With the steps that then stay apart. A library fills the GPU by splitting the sum where it must."""
        (count, rows, columns, depth), dtype = self.sizes, self.node.operand_type
        rate = self.half_flops * 2 / dtype.size
        if fma or (dtype is DType.F32 and not self.allows_tf32):
            rate = 2 * _LANES
        elif any(size.at(self.dims) * dtype.size % 16 for size in self.library_alignment):
            rate /= 3
        elif dtype is DType.F32:
            # Tensor cores transpose only halves.
            rate *= _TF32_SHARE if any(factor.is_k_major for factor in self.fused.factors) else 0.7
            is_few = count * -(-rows // 128) * -(-columns // 128) < self.gpu.multiprocessors
            rate *= _FEW_TF32_TILES if is_few else 1
        flops = 2 * count * -(-rows // 64) * 64 * -(-columns // 64) * 64 * depth
        moved = sum(self.operand_bytes) + count * rows * columns * self.step.result.dtype.size
        own = _overlapped(flops / (rate * share * self.gpu.multiprocessors), self.moving(moved))
        return own + (2 * LATENCY + LAUNCH) * len(self.fused.rights) + self.unfused_cycles

    @property
    def library_alignment(self) -> list[Index]:
        strides = (stride for operand in (self.step.left, self.step.right) for stride in operand.strides)
        return [self.step.node.shape[-1], *(stride for stride in strides if stride != 1)]
