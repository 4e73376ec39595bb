"""Tell what a folder holds, and write its page."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from kernwright.case import CaseFolder
from kernwright.case import folder as names
from kernwright.case.journal import locked
from kernwright.errors import BadInput
from kernwright.files import write_atomic
from kernwright.moe.workflow.records import BENCH_FILE, PLAN_FILE, PROFILE_FILE, TUNE_FILE
from kernwright.optimize.state import STATE
from kernwright.report import case, moe, port, repro, run, suite
from kernwright.report.markup import html_of
from kernwright.report.page import Page
from kernwright.suite.records import REPORT

PAGE = "report.html"

# A folder is of the first kind whose file it has: a built case or a port has a baseline's manifest too.
_KINDS: dict[str, Callable[[Path], Page]] = {
    STATE: run.run_page,
    REPORT: suite.suite_page,
    repro.VERDICT: repro.repro_page,
    **dict.fromkeys((PROFILE_FILE, PLAN_FILE, BENCH_FILE, TUNE_FILE), moe.moe_page),
    names.RESULT: case.built_page,
    port.MANIFEST: port.port_page,
    names.MANIFEST: case.baseline_page,
}


def write_report(folder: Path, out: Path | None = None) -> tuple[Page, Path]:
    """A report.html that the user wrote or edited stays, and ours goes beside it."""
    if out is not None and out.suffix not in (".html", ".htm"):
        raise BadInput(f"--out is {out}.", "Give a name that ends in .html.")
    with locked(folder):
        page, html = _page(folder)
    if out is None:
        return page, CaseFolder(folder).write(PAGE, html)
    write_atomic(out, html)
    return page, out


def _page(folder: Path) -> tuple[Page, str]:
    file = _result_file(folder)
    try:
        page = _KINDS[file](folder)
        return page, html_of(page)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise BadInput(
            f"{folder / file}, or a result beside it, is damaged ({type(error).__name__}: {error}).",
            "Run the command that wrote it again.",
        ) from error


def _result_file(folder: Path) -> str:
    if not folder.is_dir():
        cause = f"{folder} is a file." if folder.exists() else f"{folder} does not exist."
        raise BadInput(cause, "Give the folder of a case, a run, a suite, an MoE profile or a reproduction.")
    if file := next((name for name in _KINDS if (folder / name).is_file()), None):
        return file
    if (folder / repro.PLAN).is_file():
        raise BadInput(
            f"The plan in {folder} has not been run.", "`kernwright repro run` writes its verdict."
        )
    below = sorted({path.parent for name in _KINDS for path in folder.glob(f"*/{name}")})
    remedy = (
        f"Did you mean {' or '.join(map(str, below[:3]))}?"
        if below
        else f"It needs one of: {', '.join(_KINDS)}."
    )
    raise BadInput(f"{folder} holds no results.", remedy)
