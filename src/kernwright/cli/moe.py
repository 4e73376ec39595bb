"""`kernwright moe`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernwright.cli.flags import TargetFlags
from kernwright.cli.frame import Output, command, progress
from kernwright.errors import BadInput, CheckFailed

if TYPE_CHECKING:
    from kernwright.moe.workflow.options import LayerOptions
    from kernwright.targets import TargetOptions

app = typer.Typer(help="Find which boundary of a mixture-of-experts layer costs, plan from it, and tune.")


def _layer(flag: str, metavar: str, text: str, least: int | None = None, most: int | None = None) -> Any:
    return typer.Option(
        flag, metavar=metavar, help=text, min=least, max=most, rich_help_panel="Layer", show_default=False
    )


_CONFIG = _layer("--config", "FILE", "A model's config.json, or its folder. Other flags override it.")
_HIDDEN = _layer("--hidden", "H", "The width of a token.")
_INTERMEDIATE = _layer("--intermediate", "I", "The width inside one expert.")
_EXPERTS = _layer("--experts", "E", "Routed experts, on all ranks together.")
_TOP_K = _layer("--top-k", "K", "Experts for each token.")
_LOCAL = _layer("--local-experts", "COUNT", "Experts on one rank. Default: all.")
_EXPERT_PARALLEL = _layer("--expert-parallel", "RANKS", "Ranks that divide the experts.", 1, 2**14)
_TENSOR_PARALLEL = _layer("--tensor-parallel", "RANKS", "Ranks that divide each expert's width.", 1, 2**14)
_SHARED = _layer("--shared-intermediate", "WIDTH", "Of the shared experts, together.", 0, 2**24)
_ACTIVATION = _layer(
    "--activation", "NAME", "silu, gelu, gelu_tanh, relu, relu2, clamped_swiglu or ungated-NAME."
)
_SCORING = _layer("--scoring", "NAME", "The router's: softmax, sigmoid or sqrtsoftplus.")
_DTYPE = _layer("--dtype", "TYPE", "Of the experts' weights: bf16, fp16, fp32, fp8, fp4, int8 or int4.")
_SCALES = _layer("--scale-format", "NAME", "none, tensor, channel, block128, group, mx or nvfp4.")
_TOKENS = _layer("--tokens", "COUNT", "Tokens that the router sees. `tune` takes a list: 1,16,256.")
_PHASE = _layer("--phase", "NAME", "prefill, decode, training, or fixed (one shape). Default: by --tokens.")
_ROUTING = _layer(
    "--routing", "NAME|FILE", "uniform, skewed, skewed:EXPONENT, balanced, or recorded indices."
)
_SEED = _layer("--seed", "N", "Of the routing and the tensors.", 0, 2**32)
_TILE_ROWS = _layer("--tile-rows", "ROWS", "The tile's height, for counting padding. Default: 128.", 1, 2**20)
_LINK = _layer("--link-gb-per-s", "RATE", "Between ranks, for the model of communication. Default: 450.")


@dataclass(frozen=True)
class LayerFlags:
    config: Annotated[Path | None, _CONFIG] = None
    hidden: Annotated[int | None, _HIDDEN] = None
    intermediate: Annotated[int | None, _INTERMEDIATE] = None
    experts: Annotated[int | None, _EXPERTS] = None
    top_k: Annotated[int | None, _TOP_K] = None
    local_experts: Annotated[int | None, _LOCAL] = None
    expert_parallel: Annotated[int | None, _EXPERT_PARALLEL] = None
    tensor_parallel: Annotated[int | None, _TENSOR_PARALLEL] = None
    shared_intermediate: Annotated[int | None, _SHARED] = None
    activation: Annotated[str | None, _ACTIVATION] = None
    scoring: Annotated[str | None, _SCORING] = None
    dtype: Annotated[str | None, _DTYPE] = None
    scale_format: Annotated[str | None, _SCALES] = None
    tokens: Annotated[str | None, _TOKENS] = None
    phase: Annotated[str | None, _PHASE] = None
    routing: Annotated[str | None, _ROUTING] = None
    seed: Annotated[int | None, _SEED] = None
    tile_rows: Annotated[int | None, _TILE_ROWS] = None
    link_gb_per_s: Annotated[float | None, _LINK] = None

    def options(self) -> LayerOptions:
        from kernwright.moe.workflow.options import LayerOptions

        return LayerOptions(**vars(self))


OutDir = Annotated[Path | None, typer.Option(metavar="DIR", help="A folder for the result, as JSON.")]
Budget = Annotated[
    float, typer.Option(metavar="SECONDS", min=0.001, max=1e6, help="About how long to spend on timing.")
]
ProfileFile = Annotated[
    Path | None, typer.Option("--profile", metavar="FILE", help="From `moe profile`: its folder or its JSON.")
]
StageMs = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="""Times that you measured: '{"gemm1": 1.5, "combine": 0.4}'."""),
]


@app.command("profile")
@command
def profile(
    flags: LayerFlags,
    target: TargetFlags,
    layer: Annotated[
        str | None, typer.Option(metavar="FILE:FUNCTION", help="Your own layer, in place of the staged one.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A PyTorch profiler trace (.json or .json.gz).")
    ] = None,
    within: Annotated[
        str | None,
        typer.Option("--range", metavar="LABEL", help="The record_function around the trace's layer."),
    ] = None,
    mapping: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Kernel names and their stages, to correct the guesses."),
    ] = None,
    budget: Budget = 1.0,
    out_dir: OutDir = None,
) -> Output:
    """Time each stage of a layer against its floor, and count padding, imbalance and intermediates."""
    from kernwright.case import CaseFolder
    from kernwright.moe.workflow import stored, text
    from kernwright.moe.workflow.mapping import read_rules, rules_document
    from kernwright.moe.workflow.planning import as_it_runs, usual_tokens
    from kernwright.moe.workflow.records import MAPPING_FILE, PROFILE_FILE

    if layer is not None and trace is not None:
        raise BadInput("--layer and --trace are two things to profile.", "Give one of them.")
    if (within is not None and trace is None) or (mapping is not None and layer is None and trace is None):
        raise BadInput("--range goes with --trace, and --mapping with --trace or --layer.")
    if trace is not None and flags.tokens is None and flags.routing is None:
        raise BadInput("A trace does not say how many tokens the layer had.", "Add --tokens.")
    folder = CaseFolder(out_dir) if out_dir else None
    notes: list[str] = []
    machine = as_it_runs(_local(target))
    workload = flags.options().workload(usual_tokens(machine), notes)
    rules = read_rules(mapping) if mapping else {}

    from kernwright.moe.workflow import profiling

    if trace is not None:
        found = profiling.profile_trace(trace, within, workload, machine, rules, notes, progress)
    elif layer is not None:
        found = profiling.profile_layer(layer, workload, machine, rules, budget, notes, progress)
    else:
        found = profiling.profile_staged(workload, machine, budget, notes, progress)
    document, lines = stored.profile_document(found), text.profile_text(found)
    if folder is None:
        return Output(
            document, "\n".join([*lines, "Add --out-dir DIR to keep this for `kernwright moe plan`."])
        )
    if found.kernels and mapping is None:
        written = folder.write_json(MAPPING_FILE, rules_document(found.kernels))
        lines.append(f"To correct a kernel's stage, edit {written} and pass it as --mapping.")
    written = folder.write_report(PROFILE_FILE, document)
    lines += [*folder.notes, f"Next: kernwright moe plan --profile {shlex.quote(str(written))}"]
    return Output(document, "\n".join(lines))


@app.command("plan")
@command
def plan(
    flags: LayerFlags,
    target: TargetFlags,
    profile: ProfileFile = None,
    stage_ms: StageMs = None,
    out_dir: OutDir = None,
) -> Output:
    """Name the bottleneck, the pattern that mends it, and how to judge the result. It needs no device."""
    from kernwright.moe.workflow import stored, text
    from kernwright.moe.workflow.planning import plan_layer
    from kernwright.moe.workflow.records import PLAN_FILE, PROFILE_FILE

    measured = stored.read_profile(profile) if profile else None
    planned = plan_layer(flags.options(), target.options(), measured, stage_ms)
    folder = out_dir or _folder_of(profile, PROFILE_FILE)
    return _output(stored.plan_document(planned), text.plan_text(planned), folder, PLAN_FILE)


@app.command("tune")
@command
def tune(flags: LayerFlags, target: TargetFlags, budget: Budget = 300.0, out_dir: OutDir = None) -> Output:
    """Search the expert kernels' settings on this GPU, and store the best for `kernwright.moe.experts`."""
    from kernwright.moe.workflow import results_text, tuning
    from kernwright.moe.workflow.records import TUNE_FILE
    from kernwright.targets import resolve

    _require_folder(out_dir)
    notes: list[str] = []
    machine = resolve(_local(target))
    usual = tuning.CPU_TOKENS if machine.kind == "cpu" else tuning.GPU_TOKENS
    found = tuning.tune(flags.options().workloads(usual, notes), machine, budget, notes, progress)
    return _output({"kind": "moe_tune", **asdict(found)}, results_text.tuning_text(found), out_dir, TUNE_FILE)


@app.command("bench")
@command
def bench(
    flags: LayerFlags,
    target: TargetFlags,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `moe plan`: its folder or its JSON.")
    ] = None,
    profile: ProfileFile = None,
    stage_ms: StageMs = None,
    pattern: Annotated[
        str | None, typer.Option(metavar="KEY", help="A pattern to test in place of the plan's.")
    ] = None,
    check_only: Annotated[
        bool, typer.Option("--check-only", help="Gates and build target only. It needs no GPU.")
    ] = False,
    budget: Budget = 4.0,
    out_dir: OutDir = None,
) -> Output:
    """Run a plan's gates and ablation on Kernwright's experts, and accept or reject it."""
    from kernwright.moe.workflow import results_text, stored
    from kernwright.moe.workflow.bench import run_bench
    from kernwright.moe.workflow.domain import PATTERNS
    from kernwright.moe.workflow.options import choice
    from kernwright.moe.workflow.planning import plan_layer, target_for
    from kernwright.moe.workflow.records import BENCH_FILE, PLAN_FILE, PROFILE_FILE

    _require_folder(out_dir)
    key = pattern and choice("--pattern", pattern.replace("-", "_"), [known.key for known in PATTERNS], {})
    if plan is None:
        measured = stored.read_profile(profile) if profile else None
        planned = plan_layer(flags.options(), _local(target), measured, stage_ms)
    elif flags != LayerFlags() or profile is not None or stage_ms is not None:
        raise BadInput("--plan fixes the workload and its measurement.", "Leave it out, or the other flags.")
    else:
        planned = stored.read_plan(plan)
    machine = target_for(planned.plan.arch, _local(target))
    found = run_bench(planned, key, machine, None if check_only else budget, progress)
    folder = out_dir or _folder_of(plan, PLAN_FILE) or _folder_of(profile, PROFILE_FILE)
    lines = results_text.bench_text(found, planned.plan.fallback)
    status = CheckFailed.exit_status if found.verdict == "reject" else 0
    return _output({"kind": "moe_bench", **asdict(found)}, lines, folder, BENCH_FILE, status)


def _require_folder(out_dir: Path | None) -> None:
    """Before minutes of work, and not after."""
    from kernwright.case import CaseFolder

    if out_dir is not None:
        CaseFolder(out_dir)


def _local(target: TargetFlags) -> TargetOptions:
    if target.on is not None:
        raise BadInput("Layers are timed in this process, so --on cannot be used.", "Run the command there.")
    return target.options()


def _folder_of(path: Path | None, name: str) -> Path | None:
    """The folder that an earlier command wrote, where this one's result belongs too."""
    return path if path is None or path.is_dir() else path.parent if path.name == name else None


def _output(
    document: Mapping[str, Any], lines: list[str], out_dir: Path | None, name: str, status: int = 0
) -> Output:
    from kernwright.case import CaseFolder

    if out_dir is not None:
        folder = CaseFolder(out_dir)
        lines = [*lines, f"Wrote {folder.write_report(name, document)}.", *folder.notes]
    return Output(document, "\n".join(lines), status)
