"""The settings to start from, and those worth timing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kernwright.machine import Gpu
from kernwright.moe.chip import H100
from kernwright.moe.settings import ELEMENT_BYTES, PACKINGS, SCALE_BLOCK, Geometry, Settings, Tile

_HEIGHTS = (16, 32, 64, 128)
_L2_SHARE_BYTES = 16 * 2**20
_ACCUMULATORS_PER_THREAD = 128
# A sorted copy of the tokens lets the copy engine load them. It costs about 230 / I of the first product.
_COPYING_PAYS_FROM_INTERMEDIATE = 4096


def default_settings(geometry: Geometry, tokens: int, chip: Gpu = H100) -> Settings:
    if geometry.dtype in PACKINGS:
        return Settings(generated=True)
    settings = _with_height(geometry, tokens, _height(geometry, tokens), chip)
    # Without a sort, an expert that two tokens chose is read twice.
    return replace(settings, decode=tokens == 1 or 4 * tokens * geometry.top_k <= geometry.experts)


def candidate_settings(
    geometry: Geometry, tokens: int, chip: Gpu = H100, around: Settings | None = None
) -> list[Settings]:
    """`around` or the default, then settings that differ from it in one respect."""
    base = around or default_settings(geometry, tokens, chip)
    found = [base, replace(base, overlap_launches=not base.overlap_launches)]
    if tokens * geometry.top_k <= 2 * geometry.experts:
        found.append(replace(base, decode=not base.decode))
    if base.decode:
        found += [replace(base, gemv1=tile) for tile in _vector_tiles(geometry, 1)]
        found += [replace(base, gemv2=tile) for tile in _vector_tiles(geometry, geometry.top_k)]
        found.append(replace(base, gemv1=replace(base.gemv1, evict_first=not base.gemv1.evict_first)))
        found.append(replace(base, gemv2=replace(base.gemv2, evict_first=not base.gemv2.evict_first)))
        found += [replace(base, split_k=pieces) for pieces in (1, 2, 4)]
        return list(dict.fromkeys(found))
    heights = [height for height in _HEIGHTS if height in (base.block_m // 2, base.block_m * 2)]
    found += [_with_height(geometry, tokens, height, chip) for height in heights]
    found += [replace(base, gemm1=t) for t in _matrix_tiles(geometry, base.block_m, base.gemm1, chip)]
    found += [replace(base, gemm2=t) for t in _matrix_tiles(geometry, base.block_m, base.gemm2, chip)]
    found.append(replace(base, fuse_scatter=not base.fuse_scatter))
    if base.block_m < 128:
        found += [replace(base, split_k=pieces) for pieces in (1, 2, 4)]
    else:
        found.append(replace(base, fuse_gather=not base.fuse_gather))
    return list(dict.fromkeys(found))


def _height(geometry: Geometry, tokens: int) -> int:
    """The lowest tile that holds nearly every expert's rows, so that its weights are read once."""
    mean = tokens * geometry.top_k / geometry.experts
    return next((height for height in _HEIGHTS if mean + 3 * mean**0.5 <= height), _HEIGHTS[-1])


def _with_height(geometry: Geometry, tokens: int, height: int, chip: Gpu) -> Settings:
    size = ELEMENT_BYTES[geometry.dtype]
    height = min(height, 32) if size == 4 else height
    fills_tiles = height == _HEIGHTS[-1] and tokens * geometry.top_k > height * geometry.experts
    copies = fills_tiles and chip.has_tma and geometry.intermediate >= _COPYING_PAYS_FROM_INTERMEDIATE
    tile = _tile(size, height, fills_tiles, chip)
    first, second = tile, tile
    if tile.swap:  # Gathered rows arrive later than copied ones.
        first = replace(tile, stages=6)
    elif size == 1 and fills_tiles:
        first, second = replace(tile, tma_loads=copies), replace(tile, short_tails=True, resident=1)
    weight_bytes = geometry.hidden * geometry.intermediate * size
    return Settings(
        fuse_gather=not copies,
        persistent=True,
        block_m=height,
        gemm1=replace(
            _fitted(geometry, height, first, chip), group_m=16 if 2 * weight_bytes > _L2_SHARE_BYTES else 1
        ),
        gemm2=replace(
            _fitted(geometry, height, second, chip), group_m=8 if weight_bytes > _L2_SHARE_BYTES else 1
        ),
        gemv1=_vector_tiles(geometry, 1)[0],
        gemv2=_vector_tiles(geometry, geometry.top_k)[0],
    )


def _tile(size: int, height: int, fills_tiles: bool, chip: Gpu) -> Tile:
    if size == 4:  # Without matrix instructions, the operands of a tile are held in registers.
        return Tile(64, 32, resident=0)
    if height < 128:
        return Tile(64, 128, 4, 4, swap=chip.capability >= 90, tma_loads=True, resident=0)
    if size == 1 or chip.capability != 90:
        stages = 4 if fills_tiles or size > 1 else 6
        return Tile(128, 128 // size, 8, stages, tma_loads=True, short_tails=not fills_tiles, resident=0)
    if fills_tiles:  # This fills a Hopper to the brim.
        return Tile(256, 64, 8, 4, tma_loads=True, tma_stores=True, flatten=True)
    # Reading the weights still bounds these, and two programs share a multiprocessor.
    return Tile(128, 64, 8, 3, tma_loads=True, tma_stores=True, short_tails=True, resident=0)


def _fitted(geometry: Geometry, height: int, tile: Tile, chip: Gpu) -> Tile:
    while tile.stages > 1 and not _fits(geometry, height, tile, chip):
        tile = replace(tile, stages=tile.stages - 1)
    return tile


def _fits(geometry: Geometry, height: int, tile: Tile, chip: Gpu) -> bool:
    size = ELEMENT_BYTES[geometry.dtype]
    operands = (height + tile.block_n) * tile.block_k * size * tile.stages
    staging = height * tile.block_n if tile.flatten or tile.tma_stores else 0  # Half a tile of halves.
    shared = (operands + staging) * max(tile.resident, 1)
    # Block scales need a second accumulator.
    accumulators = height * tile.block_n * (2 if size == 1 else 1) // (32 * tile.warps)
    is_scalable = size > 1 or tile.block_k <= SCALE_BLOCK
    return shared <= chip.shared_bytes_per_block and accumulators <= _ACCUMULATORS_PER_THREAD and is_scalable


def _matrix_tiles(geometry: Geometry, height: int, base: Tile, chip: Gpu) -> list[Tile]:
    tiles = _low_tiles(base) if height < 128 else _high_tiles(base, 128 // ELEMENT_BYTES[geometry.dtype])
    return [tile for tile in tiles if _fits(geometry, height, tile, chip)]


def _low_tiles(base: Tile) -> Iterator[Tile]:
    """Reading the weights bounds these: they differ in the bytes in flight, and in how evenly they end."""
    shapes = (
        (64, 128, 3),
        (64, 128, 4),
        (64, 128, 6),
        (64, 256, 3),
        (64, 64, 6),
        (128, 128, 3),
        (128, 128, 5),
        (128, 64, 4),
    )
    for block_n, block_k, stages in shapes:
        yield replace(base, block_n=block_n, block_k=block_k, stages=stages)
    yield replace(base, tma_loads=not base.tma_loads)
    yield replace(base, swap=not base.swap)
    yield replace(base, block_n=32, block_k=256, stages=3, swap=False, tma_loads=False)
    yield replace(base, resident=2, flatten=True)


def _high_tiles(base: Tile, depth: int) -> Iterator[Tile]:
    """Arithmetic bounds these: they differ in how they hide a tile's start and end."""
    plain = replace(base, block_k=depth, flatten=False, short_tails=False, resident=0)
    for block_n, warps, stages, resident in ((256, 8, 4, 1), (128, 4, 3, 2), (128, 8, 3, 2), (128, 8, 6, 1)):
        shaped = replace(plain, block_n=block_n, warps=warps, stages=stages)
        yield shaped
        yield replace(shaped, short_tails=True)
        yield replace(shaped, resident=resident, flatten=True)
    yield replace(plain, resident=1, short_tails=True)
    yield replace(base, stages=3 if base.stages > 3 else 4)
    yield replace(base, tma_loads=not base.tma_loads)
    yield replace(base, tma_stores=not base.tma_stores)
    yield from (replace(base, group_m=group) for group in (1, 4, 8, 16))


def _vector_tiles(geometry: Geometry, experts: int) -> list[Tile]:
    """Tiles for a program that reads `experts` matrices at once; the first is the default."""
    if geometry.transposed:
        shapes = [(32, 8192, 4), (16, 8192, 4), (32, 16384, 8), (64, 16384, 8), (64, 8192, 4)]
    else:
        shapes = [(4, 8192, 8), (8, 16384, 8), (4, 4096, 4), (4, 8192, 4)]
        shapes += [(2, 4096, 4), (8, 8192, 4), (16, 16384, 8), (2, 2048, 2)]
        # The first four are the best on an H100: for one matrix and for several, in halves and in fp8.
        shapes.insert(0, shapes.pop(2 * (geometry.dtype == "fp8") + (experts > 1)))
    together = 1 << (experts - 1).bit_length()
    return [Tile(n, max(elements // n // together, 16), warps, stages=1) for n, elements, warps in shapes]
