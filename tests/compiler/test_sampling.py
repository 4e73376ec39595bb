"""Selection, seeded random numbers, and the other operators of a serving stack."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import ON_A_GPU, Traced

import kernwright
from kernwright import random
from kernwright.problem.abi import Status

pytestmark = pytest.mark.needs("g++")


def best(x, halves, longs, k):
    return [each.topk(k, largest=n != 1)[0] for n, each in enumerate((x, halves, longs))], x.sort(stable=True)


@pytest.mark.parametrize("form", ["hip-tuned", ON_A_GPU])
def test_top_k_and_sorts_at_every_length(form):
    def arguments(length, k):
        x = (torch.randn(1, length) * 50).round()
        x[0, :3], x[0, -1] = torch.tensor([math.nan, -0.0, math.inf]), -math.inf
        return x, x.bfloat16(), torch.arange(length)[None].expand(2, -1) * -(2**40), k

    traced = Traced(best, arguments(300, 7), "cuda")
    kernel = traced.kernel(form)
    for length, k in ((9, 9), (300, 7), (700, 40), (4100, 50), (8300, 600)):
        kernel.check(*arguments(length, k), units=0)
    # Where the sample sort's samples are the least keys, one bucket has more than a block holds.
    (x, *others), i = arguments(4608, 1), torch.arange(36)
    mixed = i * 0x9E3779B9 % 2**32
    x[0, i * 128 + ((mixed ^ mixed >> 15) * 0x85EBCA6B % 2**32 >> 25)] = -1000
    kernel.check(x, *others, units=0)


@pytest.mark.parametrize("form", ["hip-tuned", ON_A_GPU])
def test_top_k_of_many_keys_is_the_start_of_their_stable_sort(form):
    kernel = Traced(lambda x, k: x.topk(k), (torch.ones(2, 300), 7), "cuda").kernel(form)
    on_a_gpu = [(64, 128256, 50), (1, 3_000_001, 512), (128, 8192, 1)] * (form == "cuda-tuned")
    for rows, length, k in ((7, 150_001, 140), *on_a_gpu):
        x = (torch.randn(rows, length) * 4).round()
        # One strip holds many of the best, and the last chunk is short.
        x[0, 3:8000:256], x[0, -1], x[-1, 5:] = 99, math.nan, -math.inf
        assert torch.equal(kernel(x, k)[1], x.argsort(descending=True, stable=True)[:, :k])


def nucleus(weights, most):
    ranked, order = weights.sort(descending=True, stable=True)
    kept = ranked.masked_fill(ranked.cumsum(1) - ranked > most, 0)
    return order, kept.cumsum(1), weights.cummax(1)[0]


@pytest.mark.parametrize("form", ["hip-tuned", ON_A_GPU])
def test_scans_of_few_long_rows(form):
    kernel = Traced(nucleus, (torch.ones(2, 50_000), torch.ones(2, 1)), "cuda").kernel(form)
    for rows, length in ((2, 3), (3, 2100), *[(5, 300_001)] * (form == "cuda-tuned")):
        kernel.check(torch.randint(50, (rows, length)).float(), torch.full((rows, 1), 9.0 * length), units=0)


def test_philox_has_its_published_answer_and_a_fair_spread():
    # Random123's known answer for a counter and a key of zeros.
    assert random.philox(torch.tensor([0]), torch.tensor(0)).item() == 0x6627E8D5
    assert torch.equal(random.uniform([2, 5], 7, 3).flatten()[2:], random.uniform([8], torch.tensor([7]), 5))
    assert random.dropout(torch.ones(20_000), 0.25, 1).mean().item() == pytest.approx(1, abs=0.02)
    drawn = random.multinomial(torch.tensor([1.0, 0, 3, 4]).expand(20_000, 4), 5).flatten()
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([0.125, 0, 0.375, 0.5], abs=0.015)


def noisy(weights, x, turns):
    turned = torch.view_as_complex(x.unflatten(1, (-1, 2))) * turns[: len(x)]
    draws = (
        torch.randn(len(weights)),
        torch.rand_like(weights, dtype=torch.bfloat16),
        F.dropout(weights, 0.25),
    )
    return (
        turned,
        torch.multinomial(weights, 1),
        (weights / torch.empty_like(weights).exponential_()).argmax(1),
        *draws,
    )


def test_complex_arguments_and_results_and_pytorchs_own_draws():
    def arguments(rows):
        turns = torch.randn(9, 3, dtype=torch.complex64).conj()
        return torch.tensor([1.0, 0, 3, 4]).repeat(rows, 1), torch.randn(5, 6), turns

    fast, given = kernwright.compile(noisy, arguments(7), budget=0), arguments(40_000)
    torch.manual_seed(1)
    (turned, *chosen, normal, uniform, kept), later = fast(*given), fast(*given)
    torch.testing.assert_close(turned, noisy(*given)[0])
    for each in chosen:
        assert (each.flatten().bincount() / 40_000).tolist() == pytest.approx(
            [0.125, 0, 0.375, 0.5], abs=0.01
        )
    moments = (
        normal.mean(),
        normal.std(),
        uniform.float().mean(),
        kept.mean(),
        (kept[:, 0] == 0).float().mean(),
    )
    assert moments == pytest.approx((0, 1, 0.5, 2, 0.25), abs=0.02) and uniform.max() < 1
    torch.manual_seed(1)
    assert torch.equal(fast(*given)[3], normal) and not torch.equal(later[3], normal)


def test_segments_by_lengths_and_offsets():
    def segments(x, lengths, offsets):
        parts = [torch.segment_reduce(x, kind, lengths=lengths) for kind in ("sum", "max", "mean")]
        spread = parts[0].repeat_interleave(lengths, 0, output_size=x.shape[0])
        return parts, spread, torch.segment_reduce(x, "min", offsets=offsets)

    def arguments(lengths, offsets):
        return torch.randn(offsets[-1] + 1, 5), torch.tensor(lengths), torch.tensor(offsets)

    kernel = Traced(segments, arguments([3, 4, 2], [0, 8])).kernel("cpu-baseline")
    kernel.check(*arguments([0, 12, 0, 1], [2, 2, 7, 12]))
    assert kernel.run(*arguments([3, 4], [0, 8]))[0] == Status.BAD_VALUE


def test_a_nan_among_the_values_of_isin_hides_no_other():
    def members(x, wanted):
        return torch.isin(x, wanted), torch.isin(x, wanted, invert=True)

    x, wanted = torch.tensor([1.0, 2.5, math.nan, 70, math.inf]), torch.arange(90.0)
    kernel = Traced(members, (x, wanted)).kernel("cpu-baseline")
    for step in (40, 1):
        wanted[::step] = math.nan
        kernel.check(x, wanted)


def test_a_nan_at_the_end_of_sorted_edges_moves_no_result():
    def searched(edges, x):
        return torch.searchsorted(edges, x), torch.searchsorted(edges, x, right=True)

    edges, x = torch.arange(9.0), torch.tensor([0.5, 3, -1, 7, 7.5, 20, math.nan])
    kernel = Traced(searched, (edges, x)).kernel("cpu-tuned")
    kernel.check(edges, x)
    edges[-1] = math.nan
    kernel.check(edges, x)


def test_histograms():
    def counted(x, edges):
        return (
            x.histogram(7),
            x.histogram(5, range=(-1.0, 2.0), weight=x.abs(), density=True),
            x.histogram(edges),
        )

    kernel = Traced(counted, (torch.randn(50, 3), torch.arange(6.0))).kernel("cpu-baseline")
    for x in (torch.randn(900, 4) * 2, torch.ones(2, 2)):
        kernel.check(x, torch.tensor([-2, 0, 1, 1.5]))


def others(x, angles, offsets, ids, edges, seed):
    turned = (
        torch.view_as_complex(x.unflatten(1, (-1, 2))) * torch.polar(torch.ones_like(angles), angles)[None]
    )
    bags = [F.embedding_bag(ids, x, offsets[:-1], mode=mode, padding_idx=1) for mode in ("mean", "max")]
    return (
        (torch.view_as_real(turned).flatten(1), (turned.conj() + 2).abs()),
        (random.dropout(x, 0.3, seed, 2**33), random.multinomial(x.abs(), seed, seed)),
        (torch.searchsorted(offsets, ids, right=True), torch.bucketize(x, edges)),
        (ids.bincount(minlength=len(x)), x.histc(7, -1, 2), x.histc(3)),
        (x.logcumsumexp(1), x.clone().fill_diagonal_(-math.inf), (x > 1).nonzero_static(size=5)),
        (*bags, F.embedding_bag(ids, x, offsets, mode="sum", include_last_offset=True)),
    )


@pytest.mark.parametrize("form", ["cpu-baseline", ON_A_GPU])
def test_complex_numbers_searches_counts_and_draws(form):
    def arguments(rows, width, offsets, edges):
        x, angles, ids = torch.randn(rows, width), torch.randn(width // 2), torch.randint(rows, [offsets[-1]])
        return (
            x,
            angles,
            torch.tensor(offsets),
            ids,
            torch.randn(edges).sort()[0],
            torch.tensor(-(2**40) + rows),
        )

    torch.manual_seed(0)
    kernel = Traced(others, arguments(6, 8, [0, 3, 3, 9], 300)).kernel(form)
    kernel.check(*arguments(6, 8, [0, 3, 3, 9], 300))
    kernel.check(*arguments(11, 38, [0, 1, 20], 5))


def test_integers_and_draws_in_place_have_their_distributions():
    def draws(x):
        filled = torch.empty_like(x).uniform_(-1, 3), torch.empty_like(x).normal_(2, 0.5)
        return torch.randint(-2, 3, x.shape), torch.randint(2**40, size=x.shape), *filled

    small, large, uniform, normal = kernwright.compile(draws, [torch.ones(9)], budget=0)(torch.ones(40_000))
    assert ((small + 2).bincount() / 40_000).tolist() == pytest.approx([0.2] * 5, abs=0.01)
    moments = large.double().mean() / 2**40, uniform.min(), uniform.max(), normal.mean(), normal.std()
    assert moments == pytest.approx((0.5, -1, 3, 2, 0.5), abs=0.01)
    with pytest.raises(kernwright.Error, match="less than"):
        kernwright.compile(lambda x: torch.randint(3, 1, x.shape), [torch.ones(9)], budget=0)


def test_multinomial_refuses_the_weights_that_eager_does():
    fast = kernwright.compile(lambda weights: weights.multinomial(1), [torch.rand(3, 5)], budget=0)
    for row in ([0.0, 0.0], [1, math.nan], [1.0, -1], [1, math.inf]):
        with pytest.raises(kernwright.Error, match="multinomial has weights"):
            fast(torch.tensor([[1.0, 2.0], row]))


def test_the_edges_of_bags_histograms_and_diagonals():
    def edges(x, ids, offsets, same):
        bags = [F.embedding_bag(ids, x, offsets, mode="max", padding_idx=skipped) for skipped in (None, 0)]
        rows = [F.embedding_bag(ids.view(-1, 2), x, mode="max", padding_idx=skipped) for skipped in (None, 0)]
        return bags, rows, same.histc(10), x.clone().fill_diagonal_(0, wrap=True), torch.tensor(len(x))

    x, ids, same = torch.randn(9, 3), torch.tensor([1, 2, 2, 1, 0, 1, 3, 1]), torch.full([4], 1e9)
    x[1, 0] = math.nan
    kernel = Traced(edges, (x, ids, torch.tensor([0, 2, 4, 4, 5, 6]), same)).kernel("cpu-baseline")
    kernel.check(x, ids, torch.tensor([0, 2, 4, 4, 7]), same)
    for offsets, counted in (([1, 2], same), ([0, 9], same), ([0, 5, 2], same), ([0], x[1])):
        assert kernel.run(x, ids, torch.tensor(offsets), counted)[0] == Status.BAD_VALUE
