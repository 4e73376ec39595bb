"""How a build shares the machine with others."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any


class Gate:
    """A build says what it is about to do, and waits until it may. This one has the machine to itself."""

    waited_seconds = 0.0

    @property
    def compilers(self) -> int:
        """How many may run at once."""
        return len(os.sched_getaffinity(0))

    def admit(self, memory_bytes: int, seconds: float, compiling: Sequence[Future[Any]]) -> None:
        """Before the first tensor is made. The memory is held until `release`.

        `seconds` is a generous estimate of what the problem's size adds to the time of a small one.
        """

    def share(self) -> None:
        """Before work that others may overlap: compiling and checking."""

    def alone(self) -> None:
        """Before timing."""

    def release(self) -> None:
        """After the last tensor is gone."""
