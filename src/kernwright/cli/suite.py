"""`kernwright suite`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kernwright.cli.build import Compare, Libraries
from kernwright.cli.flags import ProblemFlags, TargetFlags
from kernwright.cli.frame import Output, command, progress
from kernwright.records import to_plain

_RACE_SECONDS, _RACE_ROUNDS = 0.16, 4


@command
def suite(
    folders: Annotated[
        list[Path], typer.Argument(help="Folders of references, or files.", show_default=False)
    ],
    problem: ProblemFlags,
    target: TargetFlags,
    out_dir: Annotated[Path, typer.Option(help="Gets a case for each problem, and the table.")] = Path(
        "cases/suite"
    ),
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="For each problem's search.")] = 0,
    compare: Compare = False,
    fit: Annotated[str | None, typer.Option(metavar="256MB", help="Scale each problem down to this.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="A subset, such as '*conv*'. Repeatable.")
    ] = None,
    check_only: Annotated[bool, typer.Option("--check-only", help="Time nothing.")] = False,
    skip_baselines: Annotated[
        bool, typer.Option("--skip-baselines", help="Write the baselines, but do not check them.")
    ] = False,
    libraries: Libraries = True,
    jobs: Annotated[
        int | None, typer.Option(help="Problems in progress at once on a device. Default: by the cores.")
    ] = None,
    time_limit: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For each problem. Default: 300, and more for a large one."),
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume an earlier run.")] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the problems over this Ray cluster.")
    ] = None,
) -> Output:
    """Build every reference in a folder, and tabulate the verdicts and the speed-ups."""
    from kernwright.errors import BadInput
    from kernwright.problem.readers.fit import parse_bytes
    from kernwright.search.tuning import Effort
    from kernwright.suite.campaign import Conditions, find_problems, run_suite
    from kernwright.suite.records import Job

    if check_only and (budget or compare):
        raise BadInput("--check-only times nothing, and --budget and --compare need times.", "Leave one out.")
    effort = Effort(
        budget,
        peers=("eager", "compiled") if compare else ("eager",),
        is_timed=not check_only,
        ablates=False,
        baseline="unchecked" if skip_baselines else "checked",
        libraries=libraries,
        seconds=_RACE_SECONDS,
        rounds=_RACE_ROUNDS,
    )
    options, fit_bytes = problem.options(), None if fit is None else parse_bytes(fit)
    todo = [
        Job(name, ref, out_dir / name, options, target.options(), effort, fit_bytes, time_limit is None)
        for name, ref in find_problems(folders, only or ()).items()
    ]
    seconds = Conditions.time_limit if time_limit is None else time_limit
    done = run_suite(todo, out_dir, Conditions(jobs, seconds + budget, fresh, ray), progress)
    return Output(
        to_plain(done.result()), f"{done.markdown()}\nWrote {out_dir}.", status=0 if done.is_ok else 1
    )
