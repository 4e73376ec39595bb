"""What decides how a layer of experts runs: its geometry, a switch for each pattern, and the tiles."""

from __future__ import annotations

from dataclasses import dataclass, fields

from kernwright.errors import BadInput

ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1}
PACKINGS = ("mxfp4", "nvfp4", "int4", "gptq", "awq")
SCALE_BLOCK = 128
# What the configs of transformers call the number of experts.
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")

# For some steps of a generated source, by name, the values of some knobs.
Knobs = tuple[tuple[str, tuple[tuple[str, int], ...]], ...]

SWITCHES = (
    "fuse_gather",
    "fuse_activation",
    "fuse_scatter",
    "padding_free",
    "persistent",
    "decode",
    "overlap_launches",
)

# The names that a profiler shows. A fused kernel counts as the stage of its product.
KERNEL_STAGES = {
    "kernwright_moe_route": "routing",
    "kernwright_moe_count": "dispatch",
    "kernwright_moe_sort": "dispatch",
    "kernwright_moe_gather": "dispatch",
    "kernwright_moe_quantize_input": "dispatch",
    "kernwright_moe_gemm1": "gemm1",
    "kernwright_moe_gemv1": "gemm1",
    "kernwright_moe_activate": "activation",
    "kernwright_moe_quantize_hidden": "activation",
    "kernwright_moe_gemm2": "gemm2",
    "kernwright_moe_gemv2": "gemm2",
    "kernwright_moe_combine": "combine",
}


def _check_types(record: Tile | Settings) -> None:
    for field in fields(record):
        if type(value := getattr(record, field.name)) is not type(field.default):
            raise BadInput(f"The setting {field.name} must be of type {field.type}, not {value!r}.")


def _check_powers_of_two(record: Tile | Settings, *names: str) -> None:
    for name in names:
        if (value := getattr(record, name)) < 1 or value & (value - 1):
            raise BadInput(f"The setting {name} must be a power of two, not {value}.")


@dataclass(frozen=True)
class Geometry:
    """A layer's sizes. `dtype` is the weights'; `local_experts` are those that this device holds (0: all)."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    dtype: str = "bf16"
    local_experts: int = 0
    transposed: bool = False  # Weights lie as gpt-oss keeps them, with the output features adjacent.

    def __post_init__(self) -> None:
        if self.dtype not in (*ELEMENT_BYTES, *PACKINGS):
            raise BadInput(
                f"Experts cannot be {self.dtype}.", f"Use one of {', '.join([*ELEMENT_BYTES, *PACKINGS])}."
            )
        object.__setattr__(self, "local_experts", self.local_experts or self.experts)


@dataclass(frozen=True)
class Pass:
    """Forward, which may keep the rows before the activation; or backward, to these `gradients`."""

    keeps: bool = False
    gradients: tuple[str, ...] = ()

    def __str__(self) -> str:
        return (
            f"backward to {', '.join(self.gradients)}"
            if self.gradients
            else "training"
            if self.keeps
            else "forward"
        )


@dataclass(frozen=True)
class Tile:
    """One product's tile. `block_n` counts weight rows, so the first product's holds gate and up."""

    block_n: int = 128
    block_k: int = 64
    warps: int = 4
    stages: int = 3
    group_m: int = 1  # Row tiles that run side by side, and so share weights in L2.
    swap: bool = False  # Weights are the left operand, so that few rows still fill a matrix instruction.
    tma_loads: bool = False
    tma_stores: bool = False
    short_tails: bool = False  # An expert's last tile has half the height where that is enough.
    resident: int = 1  # Persistent programs on each multiprocessor; 0 leaves this product to the hardware.
    flatten: bool = False  # The next tile's loads start before this one's epilogue. Excludes short tails.
    evict_first: bool = True  # The decode path's weights displace each other in L2, and nothing else.

    def __post_init__(self) -> None:
        _check_types(self)
        _check_powers_of_two(self, "block_n", "block_k", "warps")
        if min(self.stages, self.group_m) < 1 or self.resident < 0:
            raise BadInput("A tile's stages and group_m must be positive, and resident not negative.")


@dataclass(frozen=True)
class Settings:
    """Every combination computes the same layer. What a device or a layout cannot do is left out."""

    fuse_gather: bool = True  # GEMM1 reads tokens where they lie, without a sorted copy.
    fuse_activation: bool = True  # The gated activation is GEMM1's epilogue.
    fuse_scatter: bool = False  # GEMM2 writes in the tokens' order; otherwise the combine gathers.
    padding_free: bool = True  # Experts' rows are packed, and not filled up to whole tiles.
    persistent: bool = False  # A fixed number of programs loop over the tiles.
    decode: bool = False  # No sort: two matrix-vector kernels, which use `gemv1` and `gemv2`.
    overlap_launches: bool = True  # Programmatic dependent launch.
    fast_sigmoid: bool = True  # GEMM1 takes a bf16 sigmoid from the hardware's tanh, within 2^-12.
    split_k: int = 1  # Pieces of the second product's sum, which the combine adds.
    block_m: int = 64
    gemm1: Tile = Tile()
    gemm2: Tile = Tile()
    gemv1: Tile = Tile(8, 512, stages=1)
    gemv2: Tile = Tile(4, 256, stages=1)
    generated: bool = False  # The compiler's kernels run, and all the above are idle.
    schedules: tuple[tuple[str, Knobs], ...] = ()  # Theirs, for each pass that was tuned.

    def knobs_of(self, which: Pass) -> Knobs:
        return dict(self.schedules).get(str(which), ())

    def __post_init__(self) -> None:
        _check_types(self)
        _check_powers_of_two(self, "block_m", "split_k")
        least = min(self.gemm1.block_n, self.gemm1.block_k, self.gemm2.block_n, self.gemm2.block_k)
        if self.block_m < 16 or least < 32 or self.gemv1.block_n < 2:
            raise BadInput(
                "A tile is too small.",
                "block_m starts at 16, a GEMM's block_n and block_k at 32, and gemv1's block_n at 2.",
            )
