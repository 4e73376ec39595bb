"""What every command shares: its flags, its one document on standard output, and its exit status."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import inspect
import io
import os
import re
import sys
import threading
import time
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from kernwright.errors import BadInput, Error
from kernwright.files import json_text

FORMAT = 1
_INTERNAL_ERROR_STATUS = 70
_INTERRUPTED_STATUS = 130
_HEARTBEAT_SECONDS = 10
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_OWN_FLAGS = {
    "as_json": Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")],
    "debug": Annotated[bool, typer.Option("--debug", hidden=True)],
}
progress_listeners: list[Callable[[str], None]] = []
_latest: list[tuple[str, float]] = []


@dataclass(frozen=True)
class Output:
    """What a command found: `document` is printed under --json, `text` otherwise."""

    document: Mapping[str, Any]
    text: str
    status: int = 0


def command(function: Callable[..., Output]) -> Callable[..., None]:
    """Adds --json, and spreads each parameter whose type is a dataclass into that class's flags.

    Whatever is printed while the function runs, by Python or by C, goes to standard error.
    """
    hints = typing.get_type_hints(function, include_extras=True)
    groups = {name: hint for name, hint in hints.items() if name != "return" and _is_group(hint)}
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in groups:
            flags = typing.get_type_hints(groups[name], include_extras=True)
            parameters += [
                inspect.Parameter(f"{name}__{f.name}", _KEYWORD, default=f.default, annotation=flags[f.name])
                for f in dataclasses.fields(groups[name])
            ]
        else:
            parameters.append(parameter.replace(kind=_KEYWORD, annotation=hints[name]))
    parameters += [inspect.Parameter(n, _KEYWORD, default=False, annotation=a) for n, a in _OWN_FLAGS.items()]

    @functools.wraps(function)
    def run(*, as_json: bool, debug: bool, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{f.name: values.pop(f"{name}__{f.name}") for f in dataclasses.fields(group)}
            )
        with _output_to_stderr(), _heartbeat():
            output = function(**values)
        if as_json:
            sys.stdout.write(json_text({"format": FORMAT, **output.document}))
        elif output.text:
            print(_printable(output.text.rstrip("\n")))
        raise typer.Exit(output.status)

    del run.__wrapped__
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _is_group(hint: object) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


@contextlib.contextmanager
def _heartbeat() -> Iterator[None]:
    """Repeats the latest line of progress, with its age, for as long as no other comes."""
    _latest.clear()
    has_ended = threading.Event()

    def beat() -> None:
        shown = 0.0
        while not has_ended.wait(_HEARTBEAT_SECONDS / 10):
            for message, since in _latest[-1:]:
                # The pauses grow, so that a log stays short.
                if (now := time.monotonic()) - max(shown, since) >= max(
                    _HEARTBEAT_SECONDS, (now - since) / 3
                ):
                    seconds, shown = now - since, now
                    print(
                        f"  still working, {seconds:.0f} s after: {_printable(message.strip())}",
                        file=sys.stderr,
                        flush=True,
                    )

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def progress(message: str) -> None:
    _latest[:] = [(message.partition("\n")[0], time.monotonic())]
    print(_printable(message), file=sys.stderr, flush=True)
    for listener in progress_listeners:
        listener(message)


def error_document(error: Error) -> dict[str, Any]:
    line = dataclasses.asdict(error.line) if error.line else None
    return {
        "code": error.code,
        "message": str(error),
        "cause": error.cause,
        "remedy": error.remedy,
        "line": line,
    }


def failure_document(error: Error) -> dict[str, Any]:
    return {"format": FORMAT, "ok": False, "error": error_document(error)}


def run_app(app: typer.Typer, arguments: Sequence[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
    try:
        status = typer.main.get_command(app).main(list(arguments), "kernwright", standalone_mode=False)
        if status != _INTERRUPTED_STATUS:
            return int(status or 0)
        error, status = Error("Interrupted."), _INTERRUPTED_STATUS
    except (KeyboardInterrupt, typer.Abort):
        error, status = Error("Interrupted."), _INTERRUPTED_STATUS
    except Exception as caught:
        if "--debug" in arguments:
            traceback.print_exc()
        error, status = _explained(caught)
    progress(f"error: {error}")
    if "--json" in arguments:
        sys.stdout.write(json_text(failure_document(error)))
    return status


def _explained(caught: Exception) -> tuple[Error, int]:
    if isinstance(caught, Error):
        return caught, caught.exit_status
    # A usage error. Its class is Click's or Typer's own copy of it, depending on Typer's version.
    if hasattr(caught, "format_message"):
        path = getattr(getattr(caught, "ctx", None), "command_path", "kernwright")
        error = BadInput(caught.format_message() or "A command is missing.", f"See `{path} --help`.")
    elif isinstance(caught, MemoryError):
        error = BadInput("The machine ran out of memory.", "Pass smaller --dims.")
    elif isinstance(caught, OSError) and caught.filename is not None:
        error = BadInput(f"{caught.filename}: {caught.strerror}.")
    else:
        place = traceback.extract_tb(caught.__traceback__)[-1]
        cause = f"Kernwright failed with {type(caught).__name__} at {place.filename}:{place.lineno}: {caught}"
        return Error(cause, "This is a bug; --debug prints the call stack."), _INTERNAL_ERROR_STATUS
    return error, error.exit_status


def _printable(text: str) -> str:
    """A file's text must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    original = sys.stdout
    original.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        original.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
