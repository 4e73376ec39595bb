"""`kernwright bench`: check one kernel against its reference, and time both."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernwright.cli.flags import ProblemFlags, TargetFlags, told_of_gpu
from kernwright.cli.frame import Output, command, progress
from kernwright.errors import BadInput, Error, MissingTool
from kernwright.records import to_plain

if TYPE_CHECKING:
    from kernwright.problem.options import ProblemOptions

Ref = Annotated[Path, typer.Option("--ref", metavar="FILE", help="The reference, or a case's ref.py.")]
PtrSize = Annotated[
    int | None,
    typer.Option(
        metavar="COUNT", help="Elements in each buffer, for a flat reference whose dims do not say."
    ),
]
Seed = Annotated[int, typer.Option(help="Chooses the random inputs.")]
TimeLimit = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="For one call. By default it follows the problem's size."),
]


@command
def bench(
    context: typer.Context,
    kernel: Annotated[
        Path, typer.Argument(help="A file that defines solve, a Triton launcher, or ModelNew.")
    ],
    ref: Ref,
    problem: ProblemFlags,
    target: TargetFlags,
    ptr_size: PtrSize = None,
    warmup: Annotated[int, typer.Option(help="Untimed calls before each round's samples.")] = 1,
    repeat: Annotated[
        int | None, typer.Option(help="Timed calls. By default, as many as fit in 0.3 s.")
    ] = None,
    seed: Seed = 0,
    compare: Annotated[bool, typer.Option("--compare", help="Time torch.compile too.")] = False,
    sanitize: Annotated[
        bool | None,
        typer.Option(help="Run it under a sanitizer too. The default where compute-sanitizer is."),
    ] = None,
    time_limit: TimeLimit = None,
    json_out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the JSON here too.")] = None,
) -> Output:
    """Check a kernel against its reference, and time both. --NAME=VALUE sets a dim or a scalar."""
    from kernwright.case.changes import note_bench
    from kernwright.case.folder import write_named_report
    from kernwright.optimize import bench as benching
    from kernwright.optimize.text import timing_lines, verdict_lines
    from kernwright.search.subject import read_subject

    stage = "input"
    try:
        if str(kernel).startswith("--"):
            kernel = _misplaced_kernel(kernel, context.args)
        options = benching.BenchOptions(warmup, repeat, seed, compare, sanitize, time_limit)
        problem_options = told_of_gpu(_with_named_numbers(problem, context.args), target.options())
        subject = read_subject(kernel, ref, problem_options, target.options(), ptr_size)
        stage = "correctness"
        result = benching.bench(kernel, subject, options, progress)
    except Error as error:
        progress(f"error: {error}")
        output = Output(to_plain(benching.error_result(error, stage)), "", error.exit_status)
    else:
        verdict = result.verdict
        if not problem_options.eases_the_check:
            note_bench(kernel, ref, subject.target.kind, subject.target.arch, verdict.passed)
        lines = [*subject.problem.assumptions, *verdict_lines(kernel.name, verdict)]
        lines += [line for timings in result.timings for line in timing_lines(timings)]
        status = 0 if verdict.passed else 1 if verdict.checked else MissingTool.exit_status
        output = Output(
            to_plain(result.result()), "\n".join(filter(None, [*lines, result.next_step])), status
        )
    if json_out:
        write_named_report(json_out, output.document, kernel, ref)
    return output


vars(bench)["context_settings"] = {"allow_extra_args": True, "ignore_unknown_options": True}


def _misplaced_kernel(first: Path, extras: list[str]) -> Path:
    """The parser takes a --NAME=VALUE that stands before the kernel for the kernel."""
    extras.insert(0, str(first))
    for position, word in enumerate(extras):
        is_value = extras[position - 1].startswith("--") and "=" not in extras[position - 1]
        if position and not word.startswith("--") and not is_value:
            return Path(extras.pop(position))
    raise BadInput("The kernel's file is missing.", "See `kernwright bench --help`.")


def _with_named_numbers(flags: ProblemFlags, extras: Sequence[str]) -> ProblemOptions:
    """Each --NAME=VALUE applies to every set of --dims."""
    from kernwright.problem.options import ProblemOptions

    pairs, words = [], list(extras)
    while words:
        word = words.pop(0)
        joined = word if "=" in word or not words else f"{word}={words.pop(0)}"
        if not re.fullmatch(r"--[^\W\d]\w*=[-+.\d][-+.\w]*", joined):
            remedy = "A dim is given as --NAME=INT. See `kernwright bench --help`."
            raise BadInput(f"bench does not take {word}.", remedy)
        pairs.append(joined.removeprefix("--"))
    options = flags.options()
    if not pairs:
        return options
    named = ProblemOptions.parse(",".join(pairs))
    sets = tuple({**dims, **extra} for dims in options.dims or [{}] for extra in named.dims or [{}])
    return dataclasses.replace(
        options, dims=tuple(filter(None, sets)), scalars={**options.scalars, **named.scalars}
    )
