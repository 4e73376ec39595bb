"""Turn a graph's schedules into compiled source files, several at a time."""

from __future__ import annotations

import tempfile
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kernwright import targets
from kernwright.compiler import emit
from kernwright.compiler.ir.graph import Graph
from kernwright.compiler.lowering.knobs import Schedule
from kernwright.compiler.lowering.plan import Plan, make_plan
from kernwright.machine import Target
from kernwright.targets.libraries import installed_libraries


@dataclass(frozen=True)
class Source:
    """A file in the workshop. What `compiling` raises is raised again when the judge builds it."""

    path: Path
    compiling: futures.Future[targets.Built]

    def wait(self) -> Path:
        futures.wait([self.compiling])
        return self.path


class Workshop:
    """Files have the names that they will have in a case, so the build cache serves both."""

    def __init__(
        self, graph: Graph, target: Target, compilers: int, rewrites: bool = True, libraries: bool = True
    ) -> None:
        self.graph = graph
        self.target = target
        self.compilers = compilers
        self.plan = make_plan(graph, target, installed_libraries(target) if libraries else (), rewrites)
        self.default = self.plan.default_schedule()
        self.tuned_name, self.baseline_name = f"best{target.suffix}", f"kernel{target.suffix}"
        self._folder = tempfile.TemporaryDirectory(prefix="kernwright-")
        self._pool = futures.ThreadPoolExecutor(compilers)
        self._sources: dict[str, Source] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._folder.cleanup()

    def forgo_rewrites(self) -> None:
        """The steps change, so earlier schedules no longer apply."""
        self.plan = self._literal_plan()
        self.default = self.plan.default_schedule()

    def without_rewrites(self) -> Source:
        """The default schedule, by the reference's own algebra."""
        plan = self._literal_plan()
        return self._start(self.tuned_name, self._text(plan, plan.default_schedule(), self.tuned_name))

    def _literal_plan(self) -> Plan:
        return make_plan(self.graph, self.target, self.plan.libraries, rewrites=False)

    def _text(self, plan: Plan, schedule: Schedule, name: str) -> str:
        return emit.tuned(
            plan, schedule, targets.build_command(self.target, name, plan.libraries_used(schedule))
        )

    def command(self, schedule: Schedule, name: str) -> list[str]:
        return targets.build_command(self.target, name, self.plan.libraries_used(schedule))

    def tuned_text(self, schedule: Schedule, name: str) -> str:
        return self._text(self.plan, schedule, name)

    def baseline_text(self, name: str) -> str:
        return emit.baseline(self.graph, self.target, targets.build_command(self.target, name))

    def tuned(self, schedule: Schedule) -> Source:
        """Schedules that print the same text get the same `Source`."""
        return self._start(self.tuned_name, self.tuned_text(schedule, self.tuned_name))

    def marked(self, schedule: Schedule, times_file: Path) -> Source:
        """A copy of the tuned source that times its steps."""
        command = self.command(schedule, self.tuned_name)
        return self._start(self.tuned_name, emit.tuned(self.plan, schedule, command, str(times_file)))

    def baseline(self) -> Source:
        return self._start(self.baseline_name, self.baseline_text(self.baseline_name))

    def _start(self, name: str, text: str) -> Source:
        if text not in self._sources:
            path = Path(self._folder.name, str(len(self._sources)), name)
            path.parent.mkdir()
            path.write_text(text, encoding="utf-8", errors="surrogateescape")
            self._sources[text] = Source(path, self._pool.submit(targets.build, path, self.target))
        return self._sources[text]
