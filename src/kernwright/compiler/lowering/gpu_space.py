"""The knobs of a GPU kernel, and the cost model that sets them without a search."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from kernwright.compiler.ir.index import power_of_two_at_least
from kernwright.compiler.ir.scalar import Fold, Load, find
from kernwright.compiler.ir.steps import RowKernel
from kernwright.compiler.lowering.access import (
    lanes_for,
    prefers_rows,
    scattered_bytes,
    streams,
    transposed_loads,
)
from kernwright.compiler.lowering.knobs import Settings, Space, knob, powers_of_two
from kernwright.compiler.lowering.row_passes import can_split, passes_of
from kernwright.compiler.passes.axes import coarsened, flattened
from kernwright.compiler.passes.online_sums import has_online_sums, with_online_sums
from kernwright.machine import Gpu
from kernwright.problem.model import Dims

MAX_BLOCK = 1024
MAX_CLUSTER = 8
# What a thread may hold of its row, in bytes: half its registers in the largest block.
HELD_BYTES = 128
# The loads that a thread should have in flight to hide the latency of memory, in bytes.
IN_FLIGHT_BYTES = 64
# In shorter rows, the edges around the aligned vectors cost more than the vectors gain.
SHORTEST_PEELED = 256
# Accesses of fewer bytes leave a kernel bound by its instructions.
NARROW_BYTES = 8
LINE_BYTES = 128
IN_REGISTERS, IN_SHARED_MEMORY = 1, 2
MOST_SHARED_BYTES = 48 << 10
# Merging this many partial reductions from L2 is cheap beside reading one tile from memory.
PARTS_FOR_A_TILE = 512
MOST_COARSENED_LOADS = 72
# Splitting a thread's position into coordinates costs about as much as this many loads.
LOADS_TO_FIND_PLACE = 8
# The elements of a transposed tile that fill a block, and the distance at which a block shares sectors.
SMALLEST_TILE, NEAR_ELEMENTS = 512, 64
SHORT_BYTES, SHORT_GEMV_BYTES = 16 << 20, 128 << 20


@dataclass(frozen=True)
class GpuSettings(Settings):
    vec: int = knob("elements in each load and store", 1, off=1)
    threads: int = knob("threads of a block that share a row", 256)
    rows: int = knob("rows in a block, or vectors of rows", 1)
    items: int = knob("vectors that a thread loads before it uses the first", 1, off=1)
    across_rows: int = knob("neighbouring threads take neighbouring rows, not neighbours in a row")
    blocks: int = knob("rows are split until there are this many blocks; 0 leaves them whole", off=0)
    online: int = knob("a sum of exponentials shares the pass that finds the maximum", off=0)
    resident: int = knob("a row that fits stays in registers between passes", off=0)
    cluster: int = knob("blocks that hold one row together", 1)
    peeled: int = knob("rows of odd length are vectors between two scalar edges")
    transposed: int = knob("tiles of an input are transposed: 1 in registers, 2 in shared memory")
    coarsen: int = knob("rows of an image that a thread computes from the same loads", 1, off=1)
    early: int = knob("blocks start, and fetch their rows, while the kernel before still runs", off=0)

    @property
    def capacity(self) -> int:
        """The elements of a row that its threads cover in one step."""
        return self.cluster * self.threads * self.items * (1 if self.across_rows else self.vec)


@dataclass(frozen=True)
class GpuSpace(Space):
    kernel: RowKernel
    gpu: Gpu
    dims: Dims
    has_clusters: bool = False

    @cached_property
    def rows(self) -> int:
        return self.kernel.row_count.at(self.dims)

    @cached_property
    def length(self) -> int:
        return self.kernel.row_length.at(self.dims)

    @cached_property
    def passes(self) -> int:
        """As few as online sums make them."""
        return len(passes_of(with_online_sums(self.kernel)))

    @cached_property
    def read_bytes(self) -> int:
        """What the large loads bring for each element."""
        loads = [access for access in streams(self.kernel, self.dims) if isinstance(access, Load)]
        return sum(buffer.dtype.size for buffer in {load.buffer for load in loads}) or 4

    @cached_property
    def flat(self) -> RowKernel:
        return flattened(self.kernel)

    @cached_property
    def can_flatten(self) -> bool:
        """Only where the large accesses stay dense, so that only small ones divide."""
        lanes = lanes_for(self.flat, self.dims)
        accesses = streams(self.flat, self.dims)
        is_dense = all(lanes.stride(a.offset) == 1 and not getattr(a, "conditions", ()) for a in accesses)
        return self.flat is self.kernel or is_dense

    @cached_property
    def can_coarsen(self) -> bool:
        """A stencil: some buffer is read in several rows of an image."""
        kernel = self.kernel
        if kernel.columns or len(kernel.rows) < 2 or kernel.scatters or find(Fold, kernel.expressions):
            return False
        row, lane = kernel.rows[-2:]
        taps = Counter(load.buffer for load in kernel.loads if {row, lane} <= load.offset.axes)
        in_place = not set(kernel.reads).isdisjoint(kernel.writes)
        return max(taps.values(), default=0) >= 4 and not in_place

    @property
    def enough_threads(self) -> int:
        return self.gpu.multiprocessors * MAX_BLOCK

    def widest(self, settings: GpuSettings) -> int:
        """The widest vector, up to 16 bytes of the narrowest type, that keeps the large accesses aligned."""
        if settings.transposed == IN_SHARED_MEMORY:
            return 1
        kernel = self.flat if settings.peeled else self.kernel
        lanes = lanes_for(kernel, self.dims, bool(settings.across_rows), bool(settings.peeled))
        accesses = streams(kernel, self.dims)
        sizes = [access.buffer.dtype.size for access in accesses] or [4]
        multiples = [] if settings.peeled else [lanes.axis.extent]
        for access in accesses:
            if lanes.stride(access.offset):
                multiples += lanes.multiples(
                    access.offset - access.offset.constant_term + lanes.anchor.constant_term
                )
        if settings.transposed:
            dense, loads = transposed_loads(self.kernel, self.dims)
            multiples += [
                dense.extent,
                *(size for load in loads for size in lanes.along(dense).multiples(load.offset)),
            ]
        width = min(16 // min(sizes), 32 // max(sizes), 8)
        while any(size.at(self.dims) % width for size in multiples):
            width //= 2
        return width

    def choices(self, settings: GpuSettings) -> Mapping[str, tuple[int, ...]]:
        kernel, switch, count = self.kernel, (0, 1), self.gpu.multiprocessors
        is_one_row = (
            settings.resident and settings.rows == 1 and not settings.across_rows and not kernel.scans
        )
        can_peel = self.can_flatten and not (settings.across_rows or kernel.scans or settings.transposed)
        can_coarsen = self.can_coarsen and not (settings.peeled or settings.transposed)
        items = (1, 2, 3, 4, 5, 6, 7, 8, 16) if settings.resident else (1, 2, 4, 8, 16)
        return {
            "vec": powers_of_two(1, self.widest(settings)),
            "threads": (1,) if kernel.scans and settings.across_rows else powers_of_two(1, MAX_BLOCK),
            "rows": powers_of_two(1, 256) if kernel.columns or settings.transposed else (1,),
            "items": (1,) if settings.transposed == IN_REGISTERS else items,
            "blocks": (0, *(count * n for n in powers_of_two(1, 256))) if can_split(kernel) else (0,),
            "early": switch if self.has_clusters and not settings.blocks and settings.cluster == 1 else (0,),
            "online": switch if has_online_sums(kernel) else (0,),
            "resident": switch if kernel.columns and not settings.blocks else (0,),
            "cluster": powers_of_two(1, MAX_CLUSTER if self.has_clusters and is_one_row else 1),
            "peeled": switch if can_peel and (settings.peeled or self.gains_from_peeling(settings)) else (0,),
            "transposed": (0, IN_REGISTERS, IN_SHARED_MEMORY)
            if transposed_loads(kernel, self.dims)[1]
            else (0,),
            "coarsen": powers_of_two(
                1, min(16, max(1, kernel.rows[-2].extent.at(self.dims) // 2)) if can_coarsen else 1
            ),
        }

    def gains_from_peeling(self, settings: GpuSettings) -> bool:
        return self.widest(settings.changed(peeled=1)) > self.widest(settings.changed(peeled=0))

    def is_valid(self, settings: GpuSettings) -> bool:
        block = settings.threads * settings.rows
        held = settings.items * settings.vec * self.read_bytes
        fits = self.length <= settings.capacity < 2 * self.length + settings.changed(items=1).capacity
        return (
            all(getattr(settings, name) in values for name, values in self.choices(settings).items())
            and self.gpu.warp_size <= block <= MAX_BLOCK
            and (settings.items == 1 or held <= HELD_BYTES * (1 if block > 512 else 2))
            and (fits or not settings.resident)
            and (settings.transposed != IN_SHARED_MEMORY or self.shared_bytes(settings) <= MOST_SHARED_BYTES)
        )

    def shared_bytes(self, settings: GpuSettings) -> int:
        each = sum(load.dtype.size for load in transposed_loads(self.kernel, self.dims)[1])
        return each * settings.threads * (settings.rows * settings.items + 1)

    def alternatives(self, settings: GpuSettings) -> Iterator[Settings]:
        threads, rows, items, cluster = settings.threads, settings.rows, settings.items, settings.cluster
        for new_threads, new_items in ((threads * 2, -(-items // 2)), (threads // 2, items * 2)):
            yield settings.changed(threads=new_threads, items=new_items)
            if new_threads:
                yield settings.changed(
                    threads=new_threads, items=new_items, rows=threads * rows // new_threads
                )
        yield settings.changed(threads=threads * 2, rows=rows // 2)
        yield settings.changed(threads=threads // 2, rows=rows * 2)
        yield settings.changed(threads=threads * 2, cluster=cluster // 2)
        yield settings.changed(threads=threads // 2, cluster=cluster * 2)
        yield settings.changed(items=items * 2, cluster=cluster // 2)
        yield settings.changed(resident=0, cluster=1, items=min(4, power_of_two_at_least(items)))
        yield settings.changed(blocks=4 * self.gpu.multiprocessors, resident=0, cluster=1)
        if settings.transposed:
            yield from (self.transposed_in_registers(), self.transposed_in_shared_memory())

    def default(self) -> GpuSettings:
        """Starting early hides a launch, which costs a short kernel or a GEMV several percent."""
        settings, kernel = self.fitted(), self.kernel
        size = self.rows * self.length * self.read_bytes
        has_vector = any(load.offset.axes and load.offset.axes <= {*kernel.columns} for load in kernel.loads)
        is_gemv = has_vector and not settings.across_rows and not any(s.along_row for s in kernel.stores)
        is_short = size <= (SHORT_GEMV_BYTES if is_gemv else SHORT_BYTES)
        if not is_short:
            return settings
        settings = settings.changed(early=self.choices(settings)["early"][-1])
        if is_gemv and settings.early and settings.resident and settings.rows == 1:
            # Short blocks drain sooner at the kernel's end, where the next one waits.
            held = settings.items * settings.vec * self.read_bytes
            halved = settings.changed(threads=2 * settings.threads, items=settings.items // 2)
            if held >= IN_FLIGHT_BYTES and settings.items % 2 == 0 and halved.threads <= 512:
                return halved
        return settings

    def fitted(self) -> GpuSettings:
        kernel = self.kernel
        if transposed_loads(kernel, self.dims)[1] and not self.transposes_in_cache:
            in_registers, shared = self.transposed_in_registers(), self.transposed_in_shared_memory()
            return shared if self.is_narrow(in_registers.vec) and self.is_valid(shared) else in_registers
        start = GpuSettings(across_rows=int(prefers_rows(kernel, self.dims, 0)))
        lanes = lanes_for(kernel, self.dims, bool(start.across_rows))
        # Flattening costs a division for each small access.
        is_worthwhile = self.flat is kernel or self.is_narrow(self.widest(start))
        if is_worthwhile and (self.length if kernel.columns else self.rows) >= SHORTEST_PEELED:
            start = start.changed(peeled=self.choices(start)["peeled"][-1])
        vec = self.widest(start)
        # Element-by-element loads coalesce only between neighbouring threads.
        if find(Fold, kernel.expressions) or scattered_bytes(lanes, self.dims) >= self.read_bytes:
            start, vec = start.changed(peeled=0), 1
        items = min(8, max(1, IN_FLIGHT_BYTES // power_of_two_at_least(vec * self.read_bytes)))
        start = start.changed(vec=vec, items=items)
        if not kernel.columns:
            return self.elementwise(start)
        settings = self.across(start) if start.across_rows else self.along(start)
        is_local = settings.resident and settings.cluster == 1
        return settings.changed(online=int(has_online_sums(kernel) and not is_local))

    def access_bytes(self, vec: int) -> int:
        return vec * min((access.buffer.dtype.size for access in streams(self.kernel, self.dims)), default=4)

    def is_narrow(self, vec: int) -> bool:
        return self.access_bytes(vec) < NARROW_BYTES

    @property
    def tile_limits(self) -> tuple[int, int]:
        """The height and the width beyond which a transposed tile is empty."""
        dense, lane = transposed_loads(self.kernel, self.dims)[0], self.kernel.rows[-1]
        return power_of_two_at_least(dense.extent.at(self.dims)), power_of_two_at_least(
            lane.extent.at(self.dims)
        )

    @property
    def transposes_in_cache(self) -> bool:
        """Whether a tile would leave threads idle, while a plain block uses all of each sector it reads."""
        dense, rows = transposed_loads(self.kernel, self.dims)[0], self.kernel.rows
        height, *inner = (axis.extent.at(self.dims) for axis in rows[rows.index(dense) :])
        return bool(inner) and height * inner[-1] < SMALLEST_TILE and math.prod(inner) <= NEAR_ELEMENTS

    def transposed_in_registers(self) -> GpuSettings:
        vec, (height, width) = self.widest(GpuSettings(transposed=IN_REGISTERS)), self.tile_limits
        block = {16: 128, 8: 512}.get(min(vec * self.kernel.writes[0].dtype.size, 16), 256)
        threads = min(max(1, width // vec), block // min(16, max(1, height // vec)))
        return GpuSettings(vec, threads, block // threads, transposed=IN_REGISTERS)

    def transposed_in_shared_memory(self) -> GpuSettings:
        """Tiles of 64 by 64 where the tensors are that large, in blocks of 256 threads."""
        height, width = self.tile_limits
        threads = min(width, 256, 4096 // min(64, height))
        items = min(max(1, height * threads // 256), 16, max(1, self.most_items(1)))
        return GpuSettings(1, threads, 256 // threads, items, transposed=IN_SHARED_MEMORY)

    def elementwise(self, start: GpuSettings) -> GpuSettings:
        is_stencil = len(self.kernel.loads) > 4 or find(Fold, self.kernel.expressions)
        items = 1 if is_stencil else max(1, start.items // 2)
        while items > 1 and self.rows < 2 * self.enough_threads * start.vec * items:
            items //= 2
        # With short vectors or none, only coarsening shares the loads and the work of finding them.
        coarsen = 1
        while (
            start.vec <= 2 and 2 * coarsen in self.choices(start)["coarsen"] and self.pays_to_double(coarsen)
        ):
            coarsen *= 2
        return start.changed(
            items=items, threads=128 if start.vec > 1 or coarsen > 4 else 256, coarsen=coarsen
        )

    def pays_to_double(self, coarsen: int) -> bool:
        height = self.kernel.rows[-2].extent.at(self.dims)
        loads = {n: len(coarsened(self.kernel, n).loads) for n in (coarsen, 2 * coarsen)}
        low, high = (-(-height // n) * (count + LOADS_TO_FIND_PLACE) for n, count in loads.items())
        is_roomy = (
            loads[2 * coarsen] <= MOST_COARSENED_LOADS and self.rows >= 2 * coarsen * self.enough_threads
        )
        return high < 0.85 * low and (coarsen < 4 or is_roomy)

    def splits(self, start: GpuSettings) -> int:
        """Many short blocks keep every multiprocessor busy to the end, but each leaves a part to merge."""
        tiles = self.rows * -(-self.length // start.capacity)
        blocks = min(tiles // 2, math.isqrt(PARTS_FOR_A_TILE * self.rows * tiles))
        return self.gpu.multiprocessors * min(
            max(power_of_two_at_least(blocks // self.gpu.multiprocessors), 8), 256
        )

    def most_items(self, vec: int) -> int:
        return 1 << min(16, max(1, HELD_BYTES // (vec * self.read_bytes))).bit_length() - 1

    def along(self, start: GpuSettings) -> GpuSettings:
        vectors, items, most_items = -(-self.length // start.vec), start.items, self.most_items(start.vec)
        is_read_again, can_share = self.passes > 1, not self.kernel.scans
        # Odd rows gain less from a cluster than from one large block.
        in_one_block = (MAX_BLOCK if start.peeled else 512) * most_items
        if is_read_again and can_share and self.has_clusters and in_one_block < vectors:
            cluster = min(MAX_CLUSTER, power_of_two_at_least(-(-vectors // (256 * most_items))))
            threads = power_of_two_at_least(-(-vectors // (cluster * most_items)))
            if threads <= MAX_BLOCK and (self.rows * cluster >= self.gpu.multiprocessors or threads <= 512):
                return self.holding(start.changed(threads=threads, cluster=cluster), vectors)
        # A scan that is split reads its input twice.
        is_few = self.rows < self.gpu.multiprocessors * (2 if can_share else 0.5)
        if is_few and can_split(self.kernel) and vectors > MAX_BLOCK * most_items:
            return start.changed(blocks=self.splits(start))
        threads = min(power_of_two_at_least(-(-vectors // items)), MAX_BLOCK if is_read_again else 256)
        # Two blocks on a multiprocessor take turns loading and storing; one of 1024 threads is often alone.
        threads = 512 if threads > 512 and vectors <= 512 * most_items else threads
        # A row's threads should at least read two sectors together.
        fewest = 4 if self.access_bytes(start.vec) >= 16 else 8
        threads = max(threads, min(power_of_two_at_least(vectors), fewest))
        while threads < min(vectors, MAX_BLOCK) and self.rows * threads < self.enough_threads:
            threads *= 2
        settings = start.changed(threads=threads, rows=max(1, 128 // threads))
        holds_row = vectors <= threads * (most_items if is_read_again else items)
        return self.holding(settings, vectors) if holds_row else settings

    def holding(self, settings: GpuSettings, vectors: int) -> GpuSettings:
        needed = -(-vectors // (settings.threads * settings.cluster))
        return settings.changed(items=needed if needed <= 8 else 16, resident=1)

    def across(self, start: GpuSettings) -> GpuSettings:
        vec, items = start.vec, start.items
        if self.kernel.scans:
            while vec > 1 and self.rows < self.enough_threads * vec // 2:
                vec, items = vec // 2, min(16, items * 2)
            is_few = (
                8 * self.rows < self.enough_threads and self.length >= 64 * items and can_split(self.kernel)
            )
            return start.changed(
                vec=vec, threads=1, rows=64, items=items, blocks=8 * self.gpu.multiprocessors * is_few
            )
        vectors = -(-self.rows // vec)
        rows, most_items = min(32, power_of_two_at_least(vectors)), min(8, self.most_items(vec))
        if self.passes > 1 and self.length <= 512 // min(rows, 16) * most_items:
            threads = power_of_two_at_least(-(-self.length // most_items))
            return self.holding(
                start.changed(threads=threads, rows=max(256 // threads, min(rows, 16))), self.length
            )
        if self.is_narrow(vec):  # A block should read whole lines, and a thread have enough bytes in flight.
            rows = min(LINE_BYTES // self.access_bytes(vec), power_of_two_at_least(vectors))
            items = self.most_items(vec) if self.length >= 256 else items
        threads = 256 // rows
        while threads > 1 and (threads * items > self.length or vectors * threads >= 8 * self.enough_threads):
            threads //= 2
        rows = 256 // threads
        if self.is_narrow(vec) and self.length >= 1024 and threads < 4:
            threads = 4
        is_short = vectors * threads < self.enough_threads and self.length >= 8 * threads * items
        return start.changed(
            threads=threads, rows=rows, items=items, blocks=4 * self.gpu.multiprocessors * is_short
        )
