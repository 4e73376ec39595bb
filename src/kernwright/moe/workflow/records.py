"""What a layer is, what was measured on it, and the files that hold both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from kernwright.moe.planner import MoePlan
from kernwright.moe.settings import Settings

PROFILE_FILE = "moe_profile.json"
MAPPING_FILE = "moe_mapping.json"
PLAN_FILE = "moe_plan.json"
TUNE_FILE = "moe_tune.json"
BENCH_FILE = "moe_bench.json"

GEMMS = ("gemm1", "gemm2")
LAYER_STAGES = ("routing", "dispatch", "gemm1", "activation", "gemm2", "combine")
STAGES = (*LAYER_STAGES, "launch", "communication")
BOUNDARIES = (*STAGES, "padding", "imbalance")

OWN_ACTIVATION = "own"
PHASES = ("prefill", "decode", "training", "fixed")
WEIGHT_BITS = {"bf16": 16, "fp16": 16, "fp32": 32, "fp8": 8, "fp4": 4, "int8": 8, "int4": 4}
# Bytes of scales for each weight. One scale for a tensor or a channel weighs nothing to speak of.
SCALE_BYTES = {
    "none": 0.0,
    "tensor": 0.0,
    "channel": 0.0,
    "block128": 4 / 128**2,
    "group": 2 / 128,
    "mx": 1 / 32,
    "nvfp4": 1 / 16,
}
_MOST_UNMAPPED = 0.2

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Source = Literal["staged", "layer", "trace", "given", "model"]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class Router:
    """With `groups`, only the experts of a token's best `top_groups` groups compete."""

    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    normalises: bool = True


@dataclass(frozen=True)
class ModelGeometry:
    """One layer of a model. `dtype` is that of the experts' weights, and `is_transposed` gpt-oss's layout.

    The intermediate widths are one rank's share under `tensor_parallel`. Where experts work on a latent of
    the tokens, the router and the shared experts see `model_hidden` values. `packing` lays out 4-bit codes.
    """

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    local_experts: int
    dtype: str = "bf16"
    scale_format: str = "none"
    model: str = ""
    activation: str = "silu"
    has_biases: bool = False
    is_transposed: bool = False
    shared_intermediate: int = 0
    router: Router = Router()
    is_gated: bool = True
    model_hidden: int = 0
    tensor_parallel: int = 1
    packing: str = ""
    group_size: int = 128

    @property
    def width(self) -> int:
        """Of the first product's result."""
        return (1 + self.is_gated) * self.intermediate

    @property
    def token_width(self) -> int:
        return self.model_hidden or self.hidden

    @property
    def weight_bytes(self) -> float:
        scales = 2 / self.group_size if self.scale_format == "group" else SCALE_BYTES[self.scale_format]
        return WEIGHT_BITS[self.dtype] / 8 + scales

    @property
    def is_quantized(self) -> bool:
        return WEIGHT_BITS[self.dtype] < 16

    @property
    def token_dtype(self) -> str:
        return "bf16" if self.is_quantized else self.dtype

    @property
    def product_dtype(self) -> str:
        """What the matrix units multiply: narrower weights than fp8 are taken to be widened first."""
        return "fp8" if self.dtype == "fp8" else self.token_dtype

    @property
    def ranks(self) -> int:
        return -(-self.experts // self.local_experts)

    @property
    def expert_bytes(self) -> int:
        return round(self.hidden * (self.width + self.intermediate) * self.weight_bytes)

    def __str__(self) -> str:
        local = f" ({self.local_experts} local)" if self.ranks > 1 else ""
        scales = f" with {self.scale_format} scales" if self.is_quantized else ""
        sizes = f"H={self.hidden} I={self.intermediate} E={self.experts}{local} k={self.top_k}"
        sizes += f" (I is 1/{self.tensor_parallel} of the model's)" * (self.tensor_parallel > 1)
        sizes += f", shared {self.shared_intermediate}" * bool(self.shared_intermediate) + ", no gate" * (
            not self.is_gated
        )
        return f"{self.model} {sizes}, {self.dtype}{scales}".strip()


@dataclass(frozen=True)
class Workload:
    """`tokens` counts all that the router sees, whichever rank their experts are on."""

    geometry: ModelGeometry
    tokens: NonNegativeInt
    phase: str = "prefill"
    routing: str = "uniform"
    seed: NonNegativeInt = 0
    tile_rows: NonNegativeInt | None = None
    link_gb_per_s: Amount | None = None

    @property
    def is_training(self) -> bool:
        return self.phase == "training"

    def __str__(self) -> str:
        tokens = counted(self.tokens, "token")
        return f"{self.geometry}; {tokens}, {self.phase}, {self.routing} routing"


@dataclass(frozen=True)
class Counts:
    """Of the busiest rank. A row is one token at one expert; `imbalance` is the most rows over the mean."""

    rank: NonNegativeInt
    rows: NonNegativeInt
    rows_per_expert: tuple[NonNegativeInt, ...]
    empty_experts: NonNegativeInt
    imbalance: Amount
    tile_rows: NonNegativeInt
    padded_rows: NonNegativeInt
    padded_rows_by_tile: Mapping[str, NonNegativeInt]
    intermediate_bytes: Mapping[str, NonNegativeInt]

    @property
    def active_experts(self) -> int:
        return len(self.rows_per_expert) - self.empty_experts


@dataclass(frozen=True)
class Rates:
    """For each second. A copy counts both directions."""

    read_bytes: Amount
    write_bytes: Amount
    copy_bytes: Amount
    flops: Amount
    evidence: Literal["measured", "assumed"]
    fits_in_cache: bool = False


@dataclass(frozen=True)
class StageTime:
    """`ms` includes `backward_ms`. `spread` is the interquartile range over the median."""

    ms: Amount
    evidence: Literal["measured", "given", "modelled"]
    backward_ms: Amount | None = None
    spread: Amount | None = None
    floor_ms: Amount | None = None
    bound: Literal["memory", "compute"] | None = None
    bytes: NonNegativeInt = 0
    flops: NonNegativeInt = 0


@dataclass(frozen=True)
class KernelTime:
    """One name's share of one stage, for each call of the layer. `by` says what put it there."""

    name: str
    stage: str
    by: str
    launches: Amount
    ms: Amount


@dataclass(frozen=True)
class Profile:
    """`imbalance_ms` is what the products gained from the same rows spread evenly, where that was run."""

    workload: Workload
    arch: str
    device: str
    source: Source
    stages: Mapping[str, StageTime]
    counts: Counts
    rates: Rates | None = None
    launches: Amount | None = None
    imbalance_ms: Amount | None = None
    unmapped_ms: Amount = 0.0
    kernels: tuple[KernelTime, ...] = ()
    notes: tuple[str, ...] = ()
    environment: Mapping[str, object] = field(default_factory=dict)

    @property
    def total_ms(self) -> float:
        return sum(stage.ms for stage in self.stages.values()) + self.unmapped_ms

    @property
    def doubt(self) -> str:
        """Why its bottleneck is unknown, if it is."""
        share = self.unmapped_ms / (self.total_ms or 1)
        return f"{share:.0%} of the profile belongs to no stage (see --mapping)" * (share > _MOST_UNMAPPED)


@dataclass(frozen=True)
class StoredPlan(MoePlan):
    """With the profile that it was made from, less its kernels."""

    notes: tuple[str, ...]
    profile: Profile


@dataclass(frozen=True)
class Gate:
    name: str
    passed: bool
    executed_on: str
    detail: str = ""


@dataclass(frozen=True)
class BuildCheck:
    target: str
    built_for: tuple[str, ...]
    confirmed: bool
    evidence: str
    instructions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ablation:
    """`gain` is the time without the pattern over the time with it, and must clear `required`."""

    tokens: int
    routing: str
    times_ms: Mapping[str, float]
    spreads: Mapping[str, float]
    floor_ms: float
    gain: float
    interval: tuple[float, float]
    required: float
    passed: bool


@dataclass(frozen=True)
class Dropped:
    settings: Settings
    why: str


@dataclass(frozen=True)
class TunedRange:
    tokens: int
    min_tokens: int
    max_tokens: int
    default_ms: float
    best_ms: float
    floor_ms: float
    tried: int
    failed: int
    settings: Settings
    dropped: tuple[Dropped, ...]


@dataclass(frozen=True)
class Tuning:
    """`store` is None where there was nothing to choose between."""

    geometry: ModelGeometry
    device: str
    store: Path | None
    ranges: tuple[TunedRange, ...]
    notes: tuple[str, ...]
    is_training: bool = False


@dataclass(frozen=True)
class Bench:
    """Without times there is no verdict, unless something has failed."""

    verdict: Literal["accept", "reject"] | None
    reasons: tuple[str, ...]
    pattern: str
    pattern_key: str
    compared: str
    workload: Workload
    device: str
    arch: str
    timed: bool
    build: BuildCheck
    gates: tuple[Gate, ...]
    workloads: tuple[Ablation, ...]
    notes: tuple[str, ...]
