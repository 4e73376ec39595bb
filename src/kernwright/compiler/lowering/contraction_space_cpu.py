"""The back end and the tile of a matrix product or a convolution on a CPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernwright.compiler.ir.graph import Convolution, Matmul
from kernwright.compiler.ir.index import product
from kernwright.compiler.ir.steps import Contraction, Step
from kernwright.compiler.ir.tile_matmul import TileMatmul
from kernwright.compiler.lowering.contraction_space import (
    BACK_ENDS,
    TINY_SIDE,
    ContractionSettings,
    ContractionSpace,
    is_three_by_three,
    lanes_of,
    phase_count,
    used_share,
)
from kernwright.compiler.lowering.knobs import powers_of_two
from kernwright.compiler.lowering.matmul_cpu import joined_on_cpu, with_decoding
from kernwright.compiler.lowering.matmul_space import tile_matmul
from kernwright.compiler.passes.epilogues import NewName
from kernwright.compiler.passes.rewrite import depth
from kernwright.dtypes import DType
from kernwright.machine import Cpu

# With this many products for each output, a change of layout costs little beside them.
_DEEP = 256
_SHORT_SUM = 128
_MOST_DECODING_TOKENS = 384
_SMALL_IMAGE = 32 * 32
# With fewer channels, in or out, Winograd's transforms cost more than they save.
_FEWEST_TRANSFORMED = 12


@dataclass(frozen=True)
class CpuContractionSpace(ContractionSpace):
    """`step` is the contraction among the `steps`."""

    cpu: Cpu
    steps: tuple[Step, ...]
    step: Contraction

    def generated(
        self, steps: Sequence[Step], settings: ContractionSettings, new_name: NewName
    ) -> list[Step]:
        joined = joined_on_cpu(steps, self.step, self.dims, new_name)
        return with_decoding(joined, tile_matmul(joined, self.step.name))[0] if settings.prologue else joined

    @cached_property
    def joined(self) -> Sequence[Step] | None:
        dtype = self.node.operand_type
        if isinstance(self.node, Convolution) or not (dtype.is_half or dtype is DType.F32):
            return None
        return joined_on_cpu(self.steps, self.step, self.dims, lambda name: f"@{name}")

    @cached_property
    def decodes(self) -> bool:
        """Whether a step that decodes packed weights can join it."""
        if not self.joined:
            return False
        return len(with_decoding(self.joined, tile_matmul(self.joined, self.step.name))[0]) < len(self.joined)

    @cached_property
    def fused(self) -> TileMatmul | None:
        """With the steps that can join it, if any can."""
        if not self.joined:
            return None
        joins = self.decodes or {each.name for each in self.joined} != {each.name for each in self.steps}
        return tile_matmul(self.joined, self.step.name) if joins else None

    @cached_property
    def gains_from_epilogue(self) -> bool:
        """Where the result outgrows the cache, and its sums are so short that writing it counts."""
        size, fused = self.step.result.size.at(self.dims) * self.step.result.dtype.size, self.fused
        if not self.may_transform or size <= self.cpu.threads * self.cpu.l2_bytes or not fused:
            return False
        return fused.k.extent.at(self.dims) <= _SHORT_SUM

    @property
    def lanes(self) -> int:
        return lanes_of(self.node.operand_type, self.cpu)

    def has_transforms(self, back_end: str) -> bool:
        """Winograd's, for 3x3 taps at stride 1, where enough products repay each transform."""
        node = self.node
        if back_end != "tiled" or not isinstance(node, Convolution) or not is_three_by_three(node):
            return False
        _, outputs, positions = self.sides
        is_deep = self._products(node) >= 9 * _FEWEST_TRANSFORMED and outputs >= _FEWEST_TRANSFORMED
        # The weights are transformed on every call.
        return is_deep and positions >= max(256 * self.cpu.threads, self._products(node) // 2)

    def ranking(self) -> Sequence[str]:
        """Only the tiled kernel decodes. Many tokens repay stored weights, which multiply in pairs."""
        plain = self._plain_ranking()
        if not self.decodes or ("dots" in plain and self.sides[1] > _MOST_DECODING_TOKENS):
            return plain
        return tuple(dict.fromkeys(("tiled", *plain)))

    def _plain_ranking(self) -> Sequence[str]:
        node = self.node
        if isinstance(node, Matmul) and node.operand_type is DType.I8:
            return ("dots", "tiled")
        if isinstance(node, Matmul) and node.operand_type is DType.BF16 and "bf16" in self.cpu.dot_products:
            return ("onednn", "dots", "tiled") if self.cpu.isa == "avx512" else ("dots", "tiled")
        if node.operand_type is DType.BF16 and self.cpu.isa == "avx512":
            # oneDNN multiplies pairs of them at once, so it repays its reorders twice as soon.
            is_shallow = isinstance(node, Convolution) and self._products(node) < _DEEP // 2
            return ("tiled", "onednn") if is_shallow else ("onednn", "tiled")
        if isinstance(node, Convolution):
            if node.operand_type is not DType.F32:
                return ("tiled",)
            is_transformed = self.may_transform and self.has_transforms("tiled")
            prefers_onednn = self._repays_reorders(node) and not is_transformed
            return ("onednn", "tiled") if prefers_onednn else ("tiled", "onednn")
        if node.operand_type not in (DType.F32, DType.F64):
            return ("tiled",)
        # The tiled kernel has been timed against OpenBLAS only on x86, where it is the faster.
        others = ("tiled", "openblas") if self.cpu.isa.startswith("avx") else ("openblas", "tiled")
        if node.operand_type is DType.F64:
            return others
        if self.gains_from_epilogue and others[0] == "tiled":
            return ("tiled", "onednn", "openblas")
        return (*others, "onednn") if self.sides[1] <= TINY_SIDE else ("onednn", *others)

    def _products(self, node: Convolution) -> int:
        """For each output, on average."""
        return depth(node).at(self.dims) // phase_count(node)

    def _repays_reorders(self, node: Convolution) -> bool:
        """oneDNN's vectors hold channels. Ours hold positions, and suffer where images are small."""
        pixels, given = (product(image.shape[2:]).at(self.dims) for image in (node, node.inputs[0]))
        products = self._products(node) if self.sides[1] >= self.lanes else 0
        if not node.transposed and (max(node.stride) > 2 or math.prod(node.stride) > 4):
            # oneDNN reorders an input many times the output's size, which pays only against idle lanes.
            return products >= _DEEP // 2 and used_share(node.shape[-1].at(self.dims), self.lanes) < 0.75
        # Ours multiplies the zeros around the image of a transposed convolution.
        is_padded = node.transposed and phase_count(node) == 1 and pixels > 1.15 * given
        return products >= _DEEP and (pixels <= _SMALL_IMAGE or is_padded)

    def tile_choices(self, back_end: str) -> Mapping[str, tuple[int, ...]]:
        return {
            "rows": (1, 2, 3, 4, 6, 8, 12),
            "columns": tuple(self.lanes * vectors for vectors in (2, 3, 4, 6, 8)),
            "depth": (128, 256, 384, 512, 768),
            "cache_kb": powers_of_two(64, 2048),
            "epilogue": (0, 1) if self.fused and back_end == "tiled" else (0,),
            "prologue": (0, 1) if self.decodes and back_end == "tiled" else (0,),
        }

    @property
    def has_squares(self) -> bool:
        """ARM's `smmla` and `bfmmla` take two rows of each operand."""
        kind = "i8mm" if self.node.operand_type is DType.I8 else "bf16"
        return kind in self.cpu.dot_products and not self.cpu.isa.startswith("avx")

    def is_valid(self, settings: ContractionSettings) -> bool:
        # Beside the sums: a row of the right operand, and one element of the left.
        registers = (settings.rows + 1) * (settings.columns // self.lanes) + 1
        registers += settings.columns // self.lanes * (settings.back_end == "dots" and self.has_squares)
        if settings.back_end == "dots" and self.node.operand_type is DType.I8:
            # Without dot products, each product needs a register.
            registers += 2 * (self.cpu.isa == "neon") + 1 if "int8" not in self.cpu.dot_products else 0
        is_fused = settings.prologue <= settings.epilogue
        return super().is_valid(settings) and is_fused and registers <= self.cpu.vector_registers

    def with_back_end(self, settings: ContractionSettings, library: int) -> ContractionSettings:
        is_dots = BACK_ENDS[library] == "dots"
        return self.tiles("dots")[0] if is_dots else super().with_back_end(settings, library)

    def default(self) -> ContractionSettings:
        return self.tiles("dots")[0] if BACK_ENDS[self.back_ends[0]] == "dots" else super().default()

    def tiles(self, back_end: str = "tiled") -> list[ContractionSettings]:
        choices = self.tile_choices("tiled")
        cache_kb = max(kb for kb in choices["cache_kb"] if kb << 10 <= max(self.cpu.l2_bytes // 2, 64 << 10))
        start = ContractionSettings(depth=384, cache_kb=cache_kb, epilogue=int(self.gains_from_epilogue))
        if back_end == "dots":
            start = start.changed(library=BACK_ENDS.index("dots"), epilogue=0)
        elif self.decodes:
            start = start.changed(prologue=1, epilogue=1)
        tiles = [
            start.changed(rows=rows, columns=columns)
            for rows in choices["rows"]
            for columns in choices["columns"]
        ]

        def speed(tile: ContractionSettings) -> float:
            """Multiplications for each load, where a vector costs two, over the rows that are real."""
            vectors = tile.columns // self.lanes
            products = tile.rows * vectors
            if back_end == "dots" and self.has_squares and tile.rows % 2:
                return 0
            return (
                used_share(self.sides[1], tile.rows) * products / (products + (tile.rows + 2 * vectors) / 2)
            )

        return sorted(filter(self.is_valid, tiles), key=speed, reverse=True)
