"""The text of --help: what a command does, an example, and the options that apply to it."""

from __future__ import annotations

import inspect
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup

START = """\
Start with a file that has a PyTorch function in it:
  kernwright build softmax.py --dims M=4096,N=4096    # writes cases/softmax
  kernwright report cases/softmax                     # one web page
  kernwright export cases/softmax --as torch --out-dir my_ops
`kernwright doctor` lists the compilers. Each command has its own --help."""

EXAMPLES = {
    "build": "softmax.py --dims M=4096,N=4096 --dtype bf16",
    "export": "cases/softmax cases/rms_norm --as torch --out-dir my_ops",
    "report": "cases/softmax",
    "bench": "my_kernel.cu --ref softmax.py --dims M=4096,N=4096",
    "suite": "KernelBench/level1 --fit 256MB",
    "inspect": "--ref softmax.py --dims M=4096,N=4096 --out case/ref_analysis.json",
    "baseline": "--analysis case/ref_analysis.json --target hip",
    "preflight": "--baseline case/kernel.hip --ref case/ref.py",
    "optimize setup": "--baseline case/kernel.hip --ref case/ref.py --iterations 5",
    "optimize open-iter": "--run-dir case/runs/run_001",
    "optimize close-iter": "--run-dir case/runs/run_001",
    "optimize finalize": "--run-dir case/runs/run_001",
    "optimize run": "--baseline case/kernel.hip --ref case/ref.py --agent 'my-agent --edit'",
    "port": "row_sums.cu --out-dir case --dims M=40,N=70",
    "design": "softmax.py --dims M=4096,N=1000 --dtype fp32 --layout contiguous --arch neon",
    "moe profile": "--config config.json --tokens 128 --out-dir cases/moe",
    "moe plan": "--profile cases/moe",
    "moe tune": "--config config.json --tokens 1,16,256,4096",
    "moe bench": "--config config.json --tokens 32 --check-only",
    "repro draft": "paper.pdf --out-dir mine",
    "repro check": "mine",
    "repro init": "mine",
    "repro run": "mine",
    "doctor": "--target cuda",
    "skills install": "--to .claude/skills",
    "mcp": "",
}

_PANELS = {
    "From a reference to a kernel": ("build", "report", "export", "bench", "suite"),
    "Kernels that you or an agent write": ("inspect", "baseline", "preflight", "optimize"),
    "Workflows": ("port", "design", "moe", "repro"),
    "Setting up": ("doctor", "skills", "mcp"),
}
# For a command that serves some targets only: the flags that it has no use for, and its architectures.
_NARROWED = {
    "design": (("--target", "--gpu"), "native, avx2, avx512, neon, sve256, graviton3, ..."),
    "port": (("--target", "--threads"), "gfx906, gfx936, gfx942, ..."),
    "moe tune": (("--target", "--threads"), "sm_90a, ... By default, that of the GPU."),
}
_PLACEHOLDERS = {"OUT": "FILE", "JOBS": "COUNT", "WARMUP": "COUNT", "REPEAT": "COUNT", "ROUNDS": "COUNT"}
_WIDEST_NAMES = 30


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        path = ctx.command_path.partition(" ")[2]
        hidden, archs = _NARROWED.get(path, ((), ""))
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        usage = [ctx.command_path]
        params: list[Any] = [param for param in self.get_params(ctx) if not getattr(param, "hidden", False)]
        for param in params:
            if param.param_type_name == "argument":
                name = param.name.upper() + "..." * (param.nargs != 1)
                usage.append(name if param.required else f"[{name}]")
                panels["Arguments"].append((name, param.help or ""))
            elif param.opts[0] not in hidden:
                text = archs if archs and param.opts[0] == "--arch" else _described(param)
                usage += [_spelt(param)] * param.required
                panels.setdefault(param.rich_help_panel or "Options", []).append((_spelt(param), text))
        example = f"Example:\n  kernwright {path} {EXAMPLES[path]}".rstrip()
        formatter.write(_page(f"{' '.join(usage)} [OPTIONS]", self.help, example, panels))


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        path = ctx.command_path.partition(" ")[2]
        groups = {"Commands": tuple(self.commands)} if path else _PANELS
        panels = {
            title: [(name, (self.commands[name].help or "").partition("\n")[0]) for name in names]
            for title, names in groups.items()
        }
        params: list[Any] = self.get_params(ctx)
        panels["Options"] = [(_spelt(param), _described(param)) for param in params]
        own = [
            f"  kernwright {name} {text}" for name, text in EXAMPLES.items() if name.startswith(f"{path} ")
        ]
        example = "\n".join(["Examples:", *own]) if path else START
        formatter.write(_page(f"{ctx.command_path} COMMAND ...", self.help, example, panels))


def _spelt(option: Any) -> str:
    names = ", ".join([*sorted(option.opts, key=lambda name: name[1] != "-"), *option.secondary_opts])
    if option.is_flag:
        return names
    return f"{names} {option.metavar or _placeholder(option.opts[0])}"


def _placeholder(flag: str) -> str:
    word = flag.rpartition("-")[2].upper()
    return _PLACEHOLDERS.get(word, word)


def _described(option: Any) -> str:
    default, text = option.default, option.help or ""
    if default is True:
        return f"{text} On by default."
    default = f"{default:g}" if isinstance(default, float) else default
    is_shown = option.show_default and not option.is_flag and default not in (None, "", (), [])
    return f"{text} Default: {default}." if is_shown and not option.required else text


def _page(usage: str, summary: str | None, example: str, panels: dict[str, list[tuple[str, str]]]) -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), 110)
    paragraphs = (textwrap.fill(each, width) for each in inspect.cleandoc(summary or "").split("\n\n"))
    tables = ("\n".join([f"{title}:", *_rows(rows, width)]) for title, rows in panels.items() if rows)
    return "\n\n".join([f"Usage: {usage}", *paragraphs, example, *tables]) + "\n"


def _rows(rows: Sequence[tuple[str, str]], width: int) -> Iterator[str]:
    column = 4 + max((len(name) for name, _ in rows if len(name) <= _WIDEST_NAMES), default=0)
    for name, text in rows:
        lines = textwrap.wrap(text, width - column, break_on_hyphens=False) or [""]
        if len(name) <= _WIDEST_NAMES:
            yield f"  {name}".ljust(column) + lines.pop(0)
        else:
            yield f"  {name}"
        yield from (" " * column + line for line in lines)
