"""`kernwright build`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from kernwright.cli.flags import ProblemFlags, TargetFlags, told_of_gpu
from kernwright.cli.frame import Output, command, progress
from kernwright.errors import BadInput
from kernwright.records import stated_fields, to_plain

if TYPE_CHECKING:
    from kernwright.design.prerequisites import Request

Libraries = Annotated[
    bool, typer.Option(help="Let the kernel call a library, such as cuBLAS, where it is faster.")
]
Compare = Annotated[bool, typer.Option("--compare", help="Also time torch.compile.")]


@command
def build(
    problem: ProblemFlags,
    target: TargetFlags,
    ref: Annotated[
        Path | None,
        typer.Argument(help="A Python file, or a benchmark's definition.json.", show_default=False),
    ] = None,
    out_dir: Annotated[Path | None, typer.Option(help="The case folder. Default: cases/NAME.")] = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For the search. Default: 10, or 0 with --design. 0 skips it."),
    ] = None,
    compare: Compare = False,
    rewrites: Annotated[
        bool, typer.Option(help="Allow faster algebra that rounds differently, if the judge passes it.")
    ] = True,
    libraries: Libraries = True,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that you have edited, or another reference's case.")
    ] = False,
    design: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Follow a design: its knobs, plans and hypothesis.")
    ] = None,
    emit: Annotated[
        str | None,
        typer.Option(
            metavar="triton|kernelbench",
            help="Also write the kernel as Triton source or KernelBench's ModelNew, checked.",
        ),
    ] = None,
    backward: Annotated[
        bool, typer.Option("--backward", help="Also write the backward pass, checked and tuned.")
    ] = False,
    frozen: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="With --backward: an input that needs no gradient. Repeatable."),
    ] = None,
    explain: Annotated[
        bool,
        typer.Option("--explain", help="Also print the graph, the regions, the schedule and the kernel IR."),
    ] = False,
) -> Output:
    """Turn a reference into a baseline and a tuned kernel, check both, and time them."""
    options, target_options = problem.options(), target.options()
    if emit not in (None, "triton", "kernelbench"):
        raise BadInput(
            f"--emit is {emit!r}.",
            "Use --emit triton or kernelbench. --target chooses among C++, CUDA and HIP.",
        )
    if (frozen and not backward) or (backward and design):
        raise BadInput("--frozen needs --backward, and --backward goes with no --design.")
    if not (given := design or ref):
        raise BadInput("The reference is missing.", "Name its file, or a design with --design FILE.")
    progress(f"Reading {given}")

    from kernwright.build import job as building
    from kernwright.build.summary import summary
    from kernwright.case import CaseFolder
    from kernwright.problem.read import read_problem
    from kernwright.problem.source.published import reference_in
    from kernwright.search.tuning import Effort

    def shown(case: building.Case, record: dict[str, Any], text: str, is_ok: bool) -> Output:
        if explain:
            stages = case.explain()
            record, text = record | {"explanation": stages}, f"{stages}\n{text}"
        return Output(record, text, status=0 if is_ok else 1)

    also = cast("building.Emit | None", emit)
    budget = (0 if design else 10) if budget is None else budget
    effort = Effort(
        budget, ("eager", "compiled") if compare else ("eager",), rewrites=rewrites, libraries=libraries
    )
    if design:
        from kernwright.design.document import read_orders
        from kernwright.design.follow import follow

        orders = read_orders(design)
        request = _overridden(orders.request, ref, problem, target)
        folder = CaseFolder(out_dir or building.default_folder(request.ref), force, (request.ref, design))
        followed = follow(dataclasses.replace(orders, request=request), folder, effort, also, progress)
        return shown(followed.case, to_plain(followed.result()), followed.summary(), followed.is_ok)
    given = reference_in(given)
    folder = CaseFolder(out_dir or building.default_folder(given), force, inputs=(given,))
    read = read_problem(given, told_of_gpu(options, target_options))
    case = building.build(
        read,
        options,
        target_options,
        folder,
        effort,
        progress,
        also=also,
        frozen=(frozen or []) if backward else None,
    )
    return shown(case, to_plain(case.result()), summary(case), case.is_ok)


def _overridden(request: Request, ref: Path | None, problem: ProblemFlags, target: TargetFlags) -> Request:
    """What the command line says goes before what the design says."""
    if target.target not in ("auto", "cpu"):
        raise BadInput(f"A design is for a CPU, and --target is {target.target}.", "Leave --target out.")
    given = problem.options()
    options = dataclasses.replace(
        request.options, **{name: vars(given)[name] for name in stated_fields(given)}
    )
    stated = {name: value for name, value in vars(target).items() if value is not None and name != "target"}
    return dataclasses.replace(
        request, ref=ref or request.ref, options=options, target=dataclasses.replace(request.target, **stated)
    )
