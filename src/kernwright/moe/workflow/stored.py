"""Profiles and plans as JSON, and back."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from kernwright.case.folder import FORMAT
from kernwright.errors import BadInput
from kernwright.files import read_json
from kernwright.moe.workflow import routing
from kernwright.moe.workflow.costs import costs
from kernwright.moe.workflow.domain import PATTERNS
from kernwright.moe.workflow.options import check_geometry, choice
from kernwright.moe.workflow.planning import Planned
from kernwright.moe.workflow.records import (
    BOUNDARIES,
    PLAN_FILE,
    PROFILE_FILE,
    SCALE_BYTES,
    WEIGHT_BITS,
    Profile,
    StoredPlan,
)
from kernwright.records import from_plain, to_plain
from kernwright.targets.archs import kinds_of

_PROFILE_AGAIN = "Run `kernwright moe profile` again."
_PLAN_AGAIN = "Run `kernwright moe plan` again."


def profile_document(profile: Profile) -> dict[str, Any]:
    found = tuple(costs(profile))
    summary = {
        "kind": "moe_profile",
        "bottleneck": "unknown" if profile.doubt else found[0].boundary,
        "total_ms": profile.total_ms,
        "stage_ms": {name: stage.ms for name, stage in profile.stages.items()},
    }
    return {**summary, **to_plain(profile), "costs": [*map(to_plain, found)]}


def plan_document(planned: Planned) -> dict[str, Any]:
    profile = dataclasses.replace(planned.profile, kernels=())
    return {
        "kind": "moe_plan",
        **to_plain(planned.plan),
        "notes": profile.notes,
        "profile": to_plain(profile),
    }


def read_profile(path: Path) -> Profile:
    path, document = _document(path, PROFILE_FILE, "profile")
    return _checked(from_plain(Profile, document, path, _PROFILE_AGAIN), path)


def read_plan(path: Path) -> Planned:
    path, document = _document(path, PLAN_FILE, "plan")
    plan = from_plain(StoredPlan, document, path, _PLAN_AGAIN)
    choice(f"In {path}, pattern_key", plan.pattern_key, [pattern.key for pattern in PATTERNS], {})
    if not plan.timing_workloads or not 0 < plan.acceptance.confidence < 1:
        raise BadInput(f"{path} needs a timing workload, and a confidence between 0 and 1.")
    for case in plan.timing_workloads:
        tokens, source = case.get("tokens"), case.get("routing")
        if type(tokens) is not int or tokens < 1 or not isinstance(source, str):
            raise BadInput(
                f"In {path}, a timing workload is {case!r:.80}.", "Give each tokens and a routing."
            )
        routing.canonical(source)
    return Planned(plan, _checked(plan.profile, path))


def _document(path: Path, name: str, kind: str) -> tuple[Path, dict[str, Any]]:
    path = path / name if path.is_dir() else path
    document = read_json(path)
    if not isinstance(document, dict) or document.get("kind") != f"moe_{kind}":
        raise BadInput(f"{path} is not a {kind}.", f"`kernwright moe {kind} --out-dir DIR` writes {name}.")
    if document.get("format") != FORMAT:
        cause = f"{path} has format {document.get('format')}, and this version reads {FORMAT}."
        raise BadInput(cause, "Upgrade kernwright.")
    return path, document


def _checked(profile: Profile, path: Path) -> Profile:
    geometry = profile.workload.geometry
    check_geometry(geometry)
    kinds_of(profile.arch)
    choice(f"In {path}, dtype", geometry.dtype, WEIGHT_BITS, {})
    choice(f"In {path}, scale_format", geometry.scale_format, SCALE_BYTES, {})
    for name in profile.stages:
        choice(f"In {path}, a stage", name, BOUNDARIES, {})
    if not profile.stages or not profile.total_ms:
        raise BadInput(f"{path} holds no time above zero.", _PROFILE_AGAIN)
    return profile
