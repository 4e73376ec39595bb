"""`route`: from a router's logits to each token's experts and their weights."""

from __future__ import annotations

import torch
from torch import Tensor

from kernwright.errors import BadInput
from kernwright.moe.chip import chip_of
from kernwright.moe.layer import Rule, check
from kernwright.moe.running import has_triton
from kernwright.moe.weights import FLOATS


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`top_k_index` (int64) and `top_k_weights` (fp32) for logits of [tokens, E], the best expert first.

    Scores are the logits' `softmax` or `sigmoid`. `bias` is added to them for choosing only. Experts come
    from the `top_groups` best of `groups`: a group counts by its best score under softmax, and its best two
    under sigmoid. Ties go to the lower index. Whatever the logits, a token's experts are distinct and valid.
    """
    rule = Rule(top_k, scoring, renormalize, groups, groups if top_groups is None else top_groups, scale)
    _check(logits, bias, rule)
    # Neither torch.compile nor autograd can follow the launches.
    is_followed = torch.compiler.is_compiling() or (logits.requires_grad and torch.is_grad_enabled())
    if is_followed or not (logits.is_cuda and len(logits) and has_triton()):
        return _portable(logits, bias, rule)
    from kernwright.moe.kernels.route import plan_route

    index, plan = plan_route(logits, bias, rule, chip_of(logits.device))
    return index, plan.run()


def _check(logits: Tensor, bias: Tensor | None, rule: Rule) -> None:
    check("logits", logits, FLOATS, tokens=None, experts=None)
    experts = logits.shape[1]
    if bias is not None:
        check("bias", bias, FLOATS, experts=experts)
        if bias.device != logits.device:
            raise BadInput(f"bias is on {bias.device}, and logits on {logits.device}.", "Move it there.")
    if rule.scoring not in ("softmax", "sigmoid"):
        raise BadInput(f"There is no scoring {rule.scoring!r}.", "Use softmax or sigmoid.")
    if not 1 <= rule.top_groups <= rule.groups or experts % rule.groups:
        cause = f"Cannot keep {rule.top_groups} of {rule.groups} groups of {experts} experts."
        raise BadInput(cause, "groups must divide the experts, and top_groups lie between 1 and groups.")
    if not 1 <= rule.top_k <= (available := experts // rule.groups * rule.top_groups):
        raise BadInput(
            f"top_k is {rule.top_k}.", f"It must lie between 1 and the {available} experts on offer."
        )


def _portable(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    logits, is_sigmoid = logits.float(), rule.scoring == "sigmoid"
    scores = logits.sigmoid() if is_sigmoid else logits.softmax(1)
    # Logits rank as their softmax does, and do not underflow into ties.
    keys = scores + bias.detach() if bias is not None else scores if is_sigmoid else logits
    if rule.top_groups == rule.groups:
        index = _best(keys, rule.top_k)
    else:
        members = logits.shape[1] // rule.groups
        leaders = keys.unflatten(1, (rule.groups, members)).topk(min(1 + is_sigmoid, members)).values
        kept = _best(leaders.sum(2), rule.top_groups).sort().values
        offered = (kept[:, :, None] * members + torch.arange(members, device=keys.device)).flatten(1)
        index = offered.gather(1, _best(keys.gather(1, offered), rule.top_k))
    weights = scores.gather(1, index)
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return index, weights * rule.scale


def _best(keys: Tensor, count: int) -> Tensor:
    ordered = torch.where(keys.isnan(), torch.inf, keys)
    return ordered.argsort(dim=1, descending=True, stable=True)[:, :count].contiguous()
