"""From the flags' text to workloads."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernwright.errors import BadInput
from kernwright.moe.workflow import routing
from kernwright.moe.workflow.config import SIZES, ModelConfig
from kernwright.moe.workflow.records import (
    PHASES,
    SCALE_BYTES,
    WEIGHT_BITS,
    ModelGeometry,
    Router,
    Workload,
    flag,
)
from kernwright.problem.options import did_you_mean

DECODE_TOKENS = 64  # the most that count as decoding where no phase is named
_USUAL_DECODE_TOKENS = 16
_MOST = {"hidden": 2**20, "intermediate": 2**20, "experts": 2**14, "top_k": 2**14}
_MOST_ROWS = 2**26
_DTYPE_ALIASES = {
    **{"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"},
    **{"float8": "fp8", "float8_e4m3fn": "fp8", "fp8_e4m3": "fp8", "e4m3": "fp8"},
    **{"mxfp4": "fp4", "nvfp4": "fp4", "mxfp8": "fp8"},
}
_SCALE_ALIASES = {
    **dict.fromkeys(("block", "128x128", "block128x128", "block-128x128", "blockwise"), "block128"),
    **{"per-tensor": "tensor", "per-channel": "channel", "mxfp4": "mx", "mxfp8": "mx"},
}
_USUAL_SCALES = {"fp8": "block128", "fp4": "mx", "int8": "channel", "int4": "group"}
_PACKINGS = {("fp4", "mx"): ("mxfp4", 32), ("fp4", "nvfp4"): ("nvfp4", 16), ("int4", "group"): ("int4", 128)}
_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
_ACTIVATIONS = (*_FUNCTIONS, "clamped_swiglu", *(f"ungated-{name}" for name in _FUNCTIONS))
_SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
_PHASE_ALIASES = {"train": "training", "contest": "fixed"}


@dataclass(frozen=True)
class LayerOptions:
    """The flags of the same names."""

    config: Path | None = None
    hidden: int | None = None
    intermediate: int | None = None
    experts: int | None = None
    top_k: int | None = None
    local_experts: int | None = None
    dtype: str | None = None
    scale_format: str | None = None
    tokens: str | None = None
    phase: str | None = None
    routing: str | None = None
    seed: int | None = None
    tile_rows: int | None = None
    link_gb_per_s: float | None = None
    activation: str | None = None
    scoring: str | None = None
    shared_intermediate: int | None = None
    tensor_parallel: int | None = None
    expert_parallel: int | None = None

    def workloads(
        self, usual_tokens: tuple[int, ...], notes: list[str], base: Workload | None = None
    ) -> tuple[Workload, ...]:
        """One for each count of tokens. What the flags leave open comes from `base`, if there is one."""
        geometry = self._geometry(notes, base.geometry if base else None)
        phase = self.phase and choice("--phase", self.phase, PHASES, _PHASE_ALIASES)
        source = routing.canonical(self.routing) if self.routing is not None else None
        if self.tokens is not None:
            counts = _parse_tokens(self.tokens)
        elif recorded := source and routing.recorded_tokens(source, geometry):
            counts = (recorded,)
        elif phase == "decode" and base is None:
            counts = tuple(n for n in usual_tokens if n <= DECODE_TOKENS) or (_USUAL_DECODE_TOKENS,)
        else:
            counts = usual_tokens
        if max(counts) * geometry.top_k > _MOST_ROWS:
            raise BadInput(f"--tokens is {max(counts)}.", f"Give at most {_MOST_ROWS // geometry.top_k}.")
        if self.link_gb_per_s is not None and not 0 < self.link_gb_per_s < math.inf:
            raise BadInput(f"--link-gb-per-s is {self.link_gb_per_s}.", "Give a positive number.")
        given = {"routing": source, **{n: vars(self)[n] for n in ("seed", "tile_rows", "link_gb_per_s")}}
        common = replace(
            base or Workload(geometry, 0),
            geometry=geometry,
            **{name: value for name, value in given.items() if value is not None},
        )
        return tuple(replace(common, tokens=n, phase=phase or _usual_phase(n, base)) for n in counts)

    def workload(self, usual_tokens: int, notes: list[str], base: Workload | None = None) -> Workload:
        first, *others = self.workloads((usual_tokens,), notes, base)
        if others:
            raise BadInput("--tokens takes one count here.", "Each has its own bottleneck: run them in turn.")
        return first

    def _geometry(self, notes: list[str], base: ModelGeometry | None) -> ModelGeometry:
        sizes = {name: vars(self)[name] for name in SIZES if vars(self)[name] is not None}
        _check_sizes(sizes)
        sizes |= self._structure()
        if self.config is not None:
            config = ModelConfig(self.config)
            geometry = config.geometry(sizes, reads_dtype=self.dtype is None)
            notes += config.notes
        elif base is not None:
            geometry = replace(_divided(base, 1), **sizes, local_experts=sizes.get("experts", base.experts))
        elif missing := [flag(name) for name in SIZES if name not in sizes]:
            raise BadInput("The layer's geometry is missing.", f"Give --config, or add {' '.join(missing)}.")
        else:
            geometry = ModelGeometry(**sizes, local_experts=sizes["experts"])
        if "router" in sizes:
            geometry = replace(geometry, router=replace(geometry.router, scoring=sizes["router"].scoring))
        geometry = _divided(geometry, self.tensor_parallel or (base.tensor_parallel if base else 1))
        if self.expert_parallel is not None:
            if self.local_experts is not None or geometry.experts % self.expert_parallel:
                cause = f"--expert-parallel must divide the {geometry.experts} experts."
                raise BadInput(cause, "It replaces --local-experts.")
            geometry = replace(geometry, local_experts=geometry.experts // self.expert_parallel)
        elif self.local_experts is not None:
            geometry = replace(geometry, local_experts=self.local_experts)
        elif base is not None and base.experts == geometry.experts:
            geometry = replace(geometry, local_experts=base.local_experts)
        geometry = self._with_number_format(geometry)
        check_geometry(geometry)
        if not _can_group(geometry):
            notes.append("The router's groups do not suit these experts and top-k, and are left out.")
            geometry = replace(geometry, router=Router(geometry.router.scoring))
        return geometry

    def _structure(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self.activation is not None:
            name = choice("--activation", self.activation, _ACTIVATIONS, {"swiglu": "silu", "geglu": "gelu"})
            fields |= {
                "activation": name.removeprefix("ungated-"),
                "is_gated": not name.startswith("ungated-"),
            }
        if self.scoring is not None:
            fields["router"] = Router(choice("--scoring", self.scoring, _SCORINGS, {}))  # type: ignore[arg-type]
        return fields | (
            {} if self.shared_intermediate is None else {"shared_intermediate": self.shared_intermediate}
        )

    def _with_number_format(self, geometry: ModelGeometry) -> ModelGeometry:
        dtype, scales = geometry.dtype, geometry.scale_format
        if self.dtype is not None:
            dtype = choice("--dtype", self.dtype.removeprefix("torch."), WEIGHT_BITS, _DTYPE_ALIASES)
            named = {"nvfp4": "nvfp4", "mxfp8": "mx"}.get(self.dtype.strip().lower())
            scales = named or (scales if dtype == geometry.dtype else _USUAL_SCALES.get(dtype, "none"))
        if self.scale_format is not None:
            scales = choice("--scale-format", self.scale_format, SCALE_BYTES, _SCALE_ALIASES)
        if scales != "none" and dtype not in _USUAL_SCALES:
            raise BadInput(f"{dtype} weights have no {scales} scales.", "Add --dtype fp8, or the right type.")
        if (dtype, scales) == (geometry.dtype, geometry.scale_format):
            return geometry
        packing, group = _PACKINGS.get((dtype, scales), ("", 128))
        return replace(geometry, dtype=dtype, scale_format=scales, packing=packing, group_size=group)


def _divided(geometry: ModelGeometry, parts: int) -> ModelGeometry:
    """With the widths that one of so many tensor-parallel ranks has."""
    own, shared = (
        n * geometry.tensor_parallel for n in (geometry.intermediate, geometry.shared_intermediate)
    )
    if own % parts or shared % parts:
        raise BadInput(f"--tensor-parallel is {parts}.", f"It must divide the experts' width, {own}.")
    return replace(
        geometry, intermediate=own // parts, shared_intermediate=shared // parts, tensor_parallel=parts
    )


def choice(what: str, text: str, known: Collection[str], aliases: Mapping[str, str]) -> str:
    name = text.strip().lower()
    if (name := aliases.get(name, name)) not in known:
        raise BadInput(f"{what} is {text!r}.{did_you_mean(name, known)}", f"Use one of: {', '.join(known)}.")
    return name


def check_geometry(geometry: ModelGeometry) -> None:
    _check_sizes({name: getattr(geometry, name) for name in SIZES})
    for name in ("top_k", "local_experts"):
        if not 1 <= (count := getattr(geometry, name)) <= geometry.experts:
            raise BadInput(
                f"{flag(name)} is {count}, and the layer has {geometry.experts} experts.",
                f"Give a number from 1 to {geometry.experts}.",
            )


def _check_sizes(sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if not 1 <= size <= _MOST[name]:
            raise BadInput(f"{flag(name)} is {size}.", f"Give a number from 1 to {_MOST[name]}.")


def _can_group(geometry: ModelGeometry) -> bool:
    each, rest = divmod(geometry.experts, geometry.router.groups)
    return not rest and each * geometry.router.top_groups >= geometry.top_k


def _usual_phase(tokens: int, base: Workload | None) -> str:
    if base is not None and (base.tokens == tokens or base.phase not in ("decode", "prefill")):
        return base.phase
    return "decode" if tokens <= DECODE_TOKENS else "prefill"


def _parse_tokens(text: str) -> tuple[int, ...]:
    words = re.split(r"[,\s]+", text.strip(" [],"))
    # A leading zero is most likely 16,000 written with a separator.
    if not all(re.fullmatch(r"[1-9]\d{0,11}", word) for word in words):
        raise BadInput(f"--tokens is {text!r}.", "Give positive whole numbers, such as 4096 or 1,16,256.")
    return tuple(sorted(set(map(int, words))))
