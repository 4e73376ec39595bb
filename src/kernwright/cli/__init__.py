"""The command line. It presents results and holds no logic."""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Sequence

import typer

from kernwright.cli.frame import run_app
from kernwright.cli.help import Command, Group

# Each is a module of this package. It defines a `@command` function of its own name, or a Typer group named
# `app`, and imports nothing heavy until that runs. `help.py` has its place in --help and its example.
COMMANDS: tuple[str, ...] = (
    "build",
    "export",
    "suite",
    "inspect",
    "baseline",
    "preflight",
    "bench",
    "optimize",
    "port",
    "design",
    "moe",
    "repro",
    "report",
    "doctor",
    "skills",
    "mcp",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    # The collector's walks over what torch's import made would take a fifth of a short command.
    gc.set_threshold(50_000)
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    return run_app(application(arguments[:1] if arguments[0] in COMMANDS else COMMANDS), arguments)


def application(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        cls=Group, add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_top)
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        if hasattr(module, "app"):
            for each in module.app.registered_commands:
                each.cls = Command
            app.add_typer(module.app, name=name, cls=Group)
        else:
            function = getattr(module, name)
            app.command(name, cls=Command, context_settings=getattr(function, "context_settings", None))(
                function
            )
    return app


def installed_version() -> str | None:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("kernwright")
    except PackageNotFoundError:
        return None


def _print_version(asked: bool) -> None:
    if asked:
        version = installed_version()
        print(f"kernwright {version}" if version else "kernwright, run from a checkout")
        raise typer.Exit


def _top(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Turn a reference into one readable C++, CUDA or HIP kernel that is checked and tuned."""
