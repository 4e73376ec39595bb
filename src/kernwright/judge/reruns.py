"""Rerun a reference as sound kernels might compute it, on no more rows than are in doubt."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kernwright.judge.expectation import Expectation, Wanted
from kernwright.judge.memory import on_host
from kernwright.judge.narrow import plain
from kernwright.judge.noise import Disturbed, Noise, nudged, shaken
from kernwright.judge.reference import Arguments, Reference, Tensors, without_cudnn

# The first run is eager PyTorch's, and the others are disturbed.
_MOST_RUNS = 160
_OPAQUE_RUNS = 8
# The later runs are on the device in any case, since the code may compute otherwise there.
_HOST_RUNS = 6
_KEPT_BYTES = 32 << 20


class Rows:
    """The rows of an output's window that hold some places. Where rows depend on each other, all of them."""

    def __init__(self, expectation: Expectation, wanted: Wanted, places: Tensor) -> None:
        self._expectation, self._wanted = expectation, wanted
        self._chosen: Tensor | None = None
        if window := wanted.window:
            axis = window.axes[wanted.name]
            row = math.prod(wanted.shape[axis:]) // window.size
            is_chosen = torch.zeros(window.size, dtype=torch.bool, device=places.device)
            is_chosen[places // row % window.size] = True
            is_chosen[:2] = True  # a reference may treat a size of 1 apart
            if 2 * int(is_chosen.sum()) < window.size:
                self._chosen = is_chosen.nonzero().view(-1)

    @property
    def are_all(self) -> bool:
        return self._chosen is None

    @property
    def arguments(self) -> Arguments:
        window = self._wanted.window
        arguments = self._expectation.arguments.within(window)
        if window is None or self._chosen is None:
            return arguments
        if window.dim is None:
            return dataclasses.replace(arguments, rows=window.start + self._chosen)
        tensors = {name: self._taken(name, tensor) for name, tensor in arguments.tensors.items()}
        dims = {**arguments.dims, window.dim: len(self._chosen)}
        return dataclasses.replace(arguments, dims=dims, tensors=tensors)

    @functools.cached_property
    def places(self) -> Tensor | slice:
        """Where the elements of these rows lie in the flat window, in ascending order."""
        window, shape = self._wanted.window, self._wanted.shape
        if window is None or self._chosen is None:
            return slice(None)
        axis, device = window.axes[self._wanted.name], self._chosen.device
        row = math.prod(shape[axis:]) // window.size
        starts = torch.arange(math.prod(shape[:axis]), device=device)[:, None] * window.size + self._chosen
        return (starts[..., None] * row + torch.arange(row, device=device)).view(-1)

    def positions(self, places: Tensor) -> Tensor:
        return places if isinstance(self.places, slice) else torch.searchsorted(self.places, places)

    def _taken(self, name: str, tensor: Tensor) -> Tensor:
        window = self._wanted.window
        assert window is not None and self._chosen is not None
        if (axis := window.axes.get(name)) is None:
            return tensor
        rows = torch.unflatten(tensor, axis, (window.size, tensor.shape[axis] // window.size))
        return rows.index_select(axis, self._chosen).flatten(axis, axis + 1)


class Reruns:
    """Those of one trial. A run serves all of its small outputs."""

    def __init__(self, reference: Reference, expectation: Expectation) -> None:
        self._reference, self._expectation = reference, expectation
        self._kept: dict[tuple[int, bool], Tensors] = {}
        self._operand_types: dict[str, Mapping[int, torch.dtype]] = {}
        self._has_choice, self._meets_nans = True, False
        self.has_steps = True
        self.met_infinity = self.overflowed = False

    @functools.cached_property
    def has_special_inputs(self) -> bool:
        tensors = map(plain, self._expectation.arguments.tensors.values())
        ends = [end.double() for t in tensors if t.numel() for end in t.aminmax()]
        return bool(ends) and not torch.stack(ends).isfinite().all()

    def numbers(self, start: int = 0) -> Iterator[int]:
        """Ends early where the reference leaves a kernel no choice."""
        for number in range(start, _OPAQUE_RUNS if self._reference.is_opaque else _MOST_RUNS):
            if self._has_choice:
                yield number

    def run(self, wanted: Wanted, rows: Rows, number: int, spreads: bool = False) -> Tensor | None:
        """The output at these rows, flat. None where the errors led the reference out of its domain."""
        key = (number, spreads)
        outputs = self._kept.get(key) if wanted.window is None else None
        if outputs is None or wanted.name not in outputs:
            try:
                outputs = on_host(
                    self._outputs(rows.arguments, number, spreads), self._expectation.host_outputs
                )
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:  # the user's code
                outputs = {}
            if wanted.window is None:
                self._kept[key] = _smallest(outputs, _KEPT_BYTES // (len(self._kept) + 1))
        if wanted.name not in outputs or outputs[wanted.name].numel() != wanted.values[rows.places].numel():
            return None
        return plain(outputs[wanted.name]).reshape(-1)

    def nudged(self, wanted: Wanted, rows: Rows, number: int) -> Tensor | None:
        """Eager's output at nudged inputs."""
        arguments = rows.arguments
        # A sum of 16 products may err by more than 8 eps of its terms.
        weights = (t for t in self._reference.problem.tensors if t.is_state and self._expectation.flops)
        units = {t.name: 8 for t in weights if len(t.shape or ()) == 2 and min(t.shape or ()) >= 16}
        tensors = {name: nudged(each, number, units.get(name, 2)) for name, each in arguments.tensors.items()}
        try:
            output = self._reference.eager(dataclasses.replace(arguments, tensors=tensors))[wanted.name]
        except Exception:  # the user's code
            return None
        return plain(output).reshape(-1).to(wanted.values.device)

    def _outputs(self, arguments: Arguments, number: int, spreads: bool) -> Tensors:
        reference = self._reference
        if not number:
            return reference.eager(arguments)
        if reference.is_opaque:
            noise, length = Noise(number), max(arguments.dims.values(), default=1)
            tensors = {
                name: tensor if tensor.itemsize <= 2 else shaken(tensor, noise, length)
                for name, tensor in arguments.tensors.items()
            }
            return reference.eager(dataclasses.replace(arguments, tensors=tensors))
        if self._expectation.is_bound_by_launches and number <= _HOST_RUNS and arguments.rows is None:
            # Disturbing an operator reads values back many times, and each read waits for the GPU.
            with contextlib.suppress(Exception):  # the user's code may hold tensors on the device
                tensors = {name: tensor.cpu() for name, tensor in arguments.tensors.items()}
                moved = dataclasses.replace(arguments, tensors=tensors)
                outputs = self._disturbed(Reference(reference.problem, "cpu"), moved, number, spreads)
                return {name: tensor.to(reference.device) for name, tensor in outputs.items()}
        return self._disturbed(reference, arguments, number, spreads)

    def _disturbed(self, reference: Reference, arguments: Arguments, number: int, spreads: bool) -> Tensors:
        if (types := self._operand_types.get(reference.device)) is None:
            types = operand_types(reference, arguments) if self._expectation.flops else {}
            self._operand_types[reference.device] = types
        precision = reference.problem.precision
        self._meets_nans = self._meets_nans or self.has_special_inputs
        while True:
            disturbed = functools.partial(
                Disturbed,
                sample=number - 1,
                operand_types=types,
                precision=precision,
                spreads=spreads,
                expects_nans=self._meets_nans,
            )
            with without_cudnn() if self._meets_nans else contextlib.nullcontext():
                outputs, mode = reference.under(disturbed, arguments)
            if not mode.missed_nans:
                break
            self._meets_nans = True
        self._has_choice, self.has_steps = mode.had_choice, mode.had_steps
        self.met_infinity |= mode.met_infinity
        self.overflowed |= mode.overflowed
        return outputs


def _smallest(outputs: Tensors, room: int) -> Tensors:
    kept = {}
    for name, tensor in sorted(outputs.items(), key=lambda item: item[1].untyped_storage().nbytes()):
        if (room := room - tensor.untyped_storage().nbytes()) >= 0:
            kept[name] = tensor
    return kept


def operand_types(reference: Reference, arguments: Arguments) -> Mapping[int, torch.dtype]:
    """By the number of each product whose operands may round to a half, that half."""
    if reference.is_opaque or not any(tensor.itemsize <= 2 for tensor in arguments.tensors.values()):
        return {}
    outputs, flow = reference.flow(arguments)
    return flow.operand_types(outputs)
