"""Top-p and top-k filters by selection. The weights are whole numbers, so eager's sums are exact."""

import math

import pytest
import torch
from compiling import ON_A_GPU, Traced, target_for

import kernwright
from kernwright.compiler.ir.steps import Sorting
from kernwright.compiler.lowering.plan import make_plan
from kernwright.problem.abi import Status

pytestmark = pytest.mark.needs("g++")


def sampled(keys, weights, most, k):
    order = keys.argsort(descending=True, stable=True)
    ranked = weights.expand_as(keys).abs().gather(1, order)
    totals = ranked.masked_fill(ranked.cumsum(1) - ranked > most, 0).cumsum(1)
    last, wanted = keys.shape[1] - 1, totals[:, -1:] / 4
    counted = order.gather(1, (totals < wanted).sum(1, keepdim=True).clamp(max=last))
    searched = order.gather(1, torch.searchsorted(totals, wanted, right=True).clamp(max=last))
    return counted, searched, order[torch.arange(len(keys)), (totals / 2 > most).int().argmax(1)]


def ascending(keys, weights, most, k):
    ranked, order = keys.bfloat16().sort(stable=True)
    is_low = ranked < ranked.gather(1, keys.shape[1] - k)
    removed = weights.expand_as(keys).abs().gather(1, order).masked_fill(is_low, 0).cumsum(1) <= most
    removed[:, -1] = False
    return ranked.masked_fill(removed | is_low, -math.inf).gather(1, order.argsort())


def shifted(keys, weights, most, k):
    order = keys.argsort(descending=True, stable=True)
    ranked = weights.expand_as(keys).abs().gather(1, order)
    totals = ranked.cumsum(1)
    removed = totals >= most
    removed[:, 1:] = removed[:, :-1].clone()
    removed[:, 0] = False
    ranked[torch.arange(keys.shape[1], device=keys.device) >= k] = 0
    ranked[totals - ranked > most] = 0
    ranked[ranked < ranked[:, :1] / 2] = 0
    return removed.scatter(1, order, removed), torch.empty_like(ranked).scatter_(
        1, order, ranked - ranked.amax(1, True)
    )


def indexed(keys, weights, most, k):
    rows, order = torch.arange(len(keys), device=keys.device)[:, None], keys.argsort(stable=True)
    ranked = weights.expand_as(keys).abs()[rows, order]
    removed, restored = (ranked.cumsum(1) > most).roll(1, 1), torch.empty_like(keys)
    restored[rows, order] = ranked - ranked[:, k[0, 0] - 1][:, None]
    is_early = order.argsort() < k
    for row in range(len(keys)):
        keys[row, order[row][removed[row]]] = -math.inf
    return restored, is_early


def filters(*arguments):
    return sampled(*arguments), ascending(*arguments), shifted(*arguments), indexed(*arguments)


def arguments(length, rows=6):
    """The rows have distinct keys, a few values, special ones, one value, sorted keys, and NaN weights."""
    keys, weights = torch.randn(rows, length), torch.randint(-3, 4, (rows, length)).float()
    keys[1], keys[3], keys[4], weights[5] = keys[1].round(), -0.0, keys[4].sort()[0], math.nan
    keys[2, ::3], keys[2, 1::5], keys[2, 2::7] = -math.inf, math.nan, math.inf
    shares = torch.tensor([0.3, 1.0, 0.0, 0.7, -1.0, 2.5])[torch.randperm(rows) % 6]
    return keys, weights, (shares[:, None] * length).round(), torch.randint(1, length + 1, (rows, 1))


def sorts_of(plan):
    return [step for step in plan.program.steps if type(step) is Sorting]


@pytest.mark.parametrize(
    ("form", "function", "lengths"),
    [
        ("cpu-tuned", filters, (1, 2, 3, 70, 70, 1500, 1500, 40_001)),
        ("hip-tuned", ascending, (1, 700, 8300)),
        pytest.param(
            *ON_A_GPU.values, filters, (1, 2, 70, 700, 4096, 4097, *[131_072] * 5), marks=ON_A_GPU.marks
        ),
    ],
)
def test_filters_agree_with_their_sorts(form, function, lengths):
    torch.manual_seed(0)
    traced = Traced(function, arguments(5000, 7), "cpu" if form == "cpu-tuned" else "cuda")
    kernel = traced.kernel(form, rewrites=True)
    assert "kw::find_crossings" in kernel.source and "kw::sort_rows" not in kernel.source
    for length in lengths:
        if traced.admits(*(given := arguments(length))):
            kernel.check(*given, units=0)
    if form == "cpu-tuned":
        *others, k = arguments(70)
        assert kernel.run(*others, k * 0)[0] == Status.BAD_INDEX


def test_the_greatest_draw_stays_in_the_nucleus():
    def drawn(logits, u):
        ranked, order = logits.softmax(1).sort(descending=True)
        totals = ranked.masked_fill(ranked.cumsum(1) - ranked > 0.5, 0).cumsum(1)
        return order.gather(1, (totals < u * totals[:, -1:]).sum(1, keepdim=True))

    torch.manual_seed(0)
    given = torch.randn(40, 1500) * 3, torch.ones(40, 1)
    Traced(drawn, given).kernel("cpu-tuned", rewrites=True).check(*given)


def top_p(probs):
    ranked, order = probs.sort(descending=True)
    return probs.scatter(1, order, ranked.masked_fill(ranked.cumsum(1) - ranked > 0.9, 0))


def test_a_sort_stays_where_its_order_shows_or_its_sums_may_fall():
    def plan_of(function):
        return make_plan(Traced(function, (torch.rand(3, 2000),)).graph, target_for("cpu"), rewrites=True)

    def in_sorted_order(x):
        ranked = x.softmax(1).sort(descending=True)[0]
        return ranked.masked_fill(ranked.cumsum(1) > 0.9, 0)

    assert not sorts_of(plan_of(lambda x: top_p(x.softmax(1))))
    assert sorts_of(plan_of(in_sorted_order))
    assert sorts_of(signed := plan_of(top_p)) and "might be negative" in signed.notes[0]


def test_stated_probabilities_are_selected_from_and_pass_the_judge():
    probs = (torch.randn(3, 3000) * 3).softmax(1)
    fast = kernwright.compile(top_p, (probs,), budget=0, domain="probs >= 0")
    torch.testing.assert_close(fast(probs), top_p(probs))
    assert "kw::find_crossings" in fast.sources[0]
