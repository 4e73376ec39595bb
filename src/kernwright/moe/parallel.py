"""Expert parallelism: each choice travels to its expert's rank, and its result travels back.

The tokens go in chunks, so that one chunk's exchanges run under another's products. The backward pass sends
the results' gradients the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable

from kernwright.errors import BadInput, IndexOutOfRange
from kernwright.moe import running
from kernwright.moe.layer import Layer
from kernwright.moe.settings import Settings

_CHUNKS = 2
_TRAVELLING = ("x", "top_k_weights")


@dataclass(frozen=True)
class _Routes:
    """For each chunk: the `choices` that leave, by rank, and how many go to each rank and come from each."""

    group: distributed.ProcessGroup
    shape: torch.Size
    choices: Sequence[Tensor]
    sent: list[list[int]]
    received: list[list[int]]

    def _start(self, rows: Tensor, leaving: list[int], arriving: list[int]) -> Callable[[], Tensor]:
        arrived = rows.new_empty(sum(arriving), *rows.shape[1:])
        work = distributed.all_to_all_single(
            arrived, rows.contiguous(), arriving, leaving, self.group, async_op=True
        )

        def wait() -> Tensor:
            work.wait()
            return arrived

        return wait

    def round_trip(
        self, of_tokens: Tensor, of_choices: Sequence[Tensor], work: Callable[..., Sequence[Tensor]]
    ) -> list[Tensor]:
        """`work(chunk, *rows)` runs where the experts are. Its results come back as [tokens, k, width]."""
        dispatches = []
        for choices, sent, received in zip(self.choices, self.sent, self.received, strict=True):
            rows = [
                of_tokens[choices // self.shape[1]],
                *(each.flatten()[choices, None] for each in of_choices),
            ]
            dispatches.append([self._start(each, sent, received) for each in rows])
        combines = [
            [
                self._start(each, self.received[n], self.sent[n])
                for each in work(n, *(wait() for wait in waits))
            ]
            for n, waits in enumerate(dispatches)
        ]
        results = []
        for waits in zip(*combines, strict=True):
            rows = [wait() for wait in waits]
            spread = rows[0].new_zeros(self.shape.numel(), rows[0].shape[1])
            for choices, each in zip(self.choices, rows, strict=True):
                spread[choices] = each
            results.append(spread.view(*self.shape, spread.shape[1]))
        return results


def across_ranks(layer: Layer, group: distributed.ProcessGroup, settings: Settings | None) -> Tensor:
    if layer.expert_map is not None:
        raise BadInput(
            "With a process_group, rank r holds the experts from r * E on.", "Leave expert_map out."
        )
    wanted = layer.wanted_gradients()
    routes = _routes(layer, group, wanted)
    if wanted:
        result: Tensor = _Exchanged.apply(layer, routes, wanted, *layer.tensors().values())  # type: ignore[no-untyped-call]
        return result
    return _forward(layer, routes, lambda local: running.infer(local, settings))


def _routes(layer: Layer, group: distributed.ProcessGroup, wanted: Sequence[str]) -> _Routes:
    """The ranks tell each other their counts, and what would make one of them stop while the others wait."""
    ranks, local, index = group.size(), layer.down.shape[0], layer.top_k_index.long()
    chunk = torch.arange(layer.tokens, device=index.device)[:, None] * _CHUNKS // max(layer.tokens, 1)
    is_real = (index >= 0) & (index < ranks * local)
    keys = torch.where(is_real, chunk * ranks + index // local, _CHUNKS * ranks).flatten()
    counts = torch.bincount(keys, minlength=_CHUNKS * ranks + 1)[:-1].view(_CHUNKS, ranks)
    is_wrong = ((index < -1) | (index > ranks * local)).any()
    terms = index.new_tensor([local, bool(wanted), *(name in wanted for name in _TRAVELLING)])
    told = torch.cat([counts.T, torch.cat([is_wrong[None], terms]).expand(ranks, -1)], 1).contiguous()
    distributed.all_to_all_single(heard := torch.empty_like(told), told, group=group)
    heard, sent = heard.cpu(), counts.tolist()
    if wrong := heard[:, _CHUNKS].nonzero().flatten().tolist():
        cause = f"On rank {wrong[0]}, top_k_index names an expert that does not exist."
        raise IndexOutOfRange(cause, f"Use 0 to {ranks * local - 1}, or -1 or {ranks * local} for no expert.")
    if len(heard[:, _CHUNKS + 1 :].unique(dim=0)) > 1:
        cause = "The ranks differ in their number of experts, or in what needs a gradient."
        raise BadInput(
            cause, "Give each as many experts, and the same requires_grad, also where it has no token."
        )
    leaving = [sum(each) for each in sent]
    choices = keys.argsort(stable=True)[: sum(leaving)].split(leaving)
    return _Routes(group, index.shape, choices, sent, heard[:, :_CHUNKS].T.tolist())


def _forward(layer: Layer, routes: _Routes, run: Callable[[Layer], Tensor]) -> Tensor:
    def work(_: int, x: Tensor, index: Tensor, weights: Tensor) -> list[Tensor]:
        return [run(replace(layer, x=x, top_k_index=index, top_k_weights=weights))]

    (rows,) = routes.round_trip(layer.x, (layer.top_k_index % layer.down.shape[0], layer.top_k_weights), work)
    return rows.sum(1)


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, routes: _Routes, wanted: tuple[str, ...], *tensors: Tensor) -> Tensor:
        kept: list[Tensor] = []

        def run(local: Layer) -> Tensor:
            out, before = running.forward(local)
            kept.extend([local.x, local.top_k_index, local.top_k_weights, before])
            return out

        out = _forward(layer, routes, run)
        ctx.names, ctx.routes, ctx.wanted = list(layer.tensors()), routes, wanted
        ctx.form = layer.with_tensors(dict.fromkeys(ctx.names, torch.empty(0)))
        ctx.save_for_backward(*tensors, *kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.wanted
        layer, kept = (
            ctx.form.with_tensors(dict(zip(ctx.names, saved, strict=False))),
            saved[len(ctx.names) :],
        )
        travelling, found = [name for name in _TRAVELLING if name in wanted], dict[str, Tensor]()

        def work(chunk: int, rows: Tensor) -> list[Tensor]:
            x, index, weights, before = kept[4 * chunk : 4 * chunk + 4]
            local = replace(layer, x=x, top_k_index=index, top_k_weights=weights)
            own = dict(zip(wanted, running.backward(local, before, rows, wanted), strict=True))
            for name in (name for name in wanted if name not in travelling):
                part = own[name].mT if name in layer.transposed else own[name]
                found[name] = found[name].add_(part) if name in found else part
            return [own[name] for name in travelling]

        for name, rows in zip(travelling, ctx.routes.round_trip(gradient, (), work), strict=True):
            found[name] = rows.sum(1) if name == "x" else rows[..., 0]
        return None, None, None, *map(found.get, ctx.names)
