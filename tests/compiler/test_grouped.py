"""Matmuls over groups whose sizes a tensor gives, and the sort that makes such groups."""

import pytest
import torch
from compiling import IN_A_CAMPAIGN, ON_A_GPU, Traced
from tensor_cores import assert_clean_under_nvcc, generated, judged, whole

from kernwright.grouping import group, grouped_matmul


def ragged_products(x, order, w, ends):
    """Ragged rows with a gather and a mask over the rows of no group, and then a ragged sum."""
    rows = x.index_select(0, order)
    in_a_group = torch.arange(order.shape[0], device=x.device)[:, None] < ends[-1]
    return torch.where(in_a_group, grouped_matmul(rows, w.mT, ends), 7), grouped_matmul(rows.T, rows, ends)


def arguments(sizes, rest=5, depth=72):
    ends = torch.tensor(sizes).cumsum(0).int()
    return whole(50, depth), torch.randint(50, (sum(sizes) + rest,)), whole(len(sizes), 40, depth), ends


@pytest.mark.parametrize(
    ("on", "knobs"),
    [
        ("wgmma", {"rows": 128, "columns": 64, "ping_pong": 0, "cluster": 2}),
        pytest.param("wgmma", {"rows": 64, "columns": 64, "ping_pong": 1}, marks=IN_A_CAMPAIGN),
        pytest.param("mma", {}, marks=IN_A_CAMPAIGN),
        pytest.param("gfx90a", {}, marks=IN_A_CAMPAIGN),
    ],
)
def test_groups_of_any_size_on_tensor_cores(on, knobs):
    kernel = generated(ragged_products, *arguments([3, 0, 130]), on=on, **knobs)
    for given in (
        arguments([0, 129, 1, 0, 64]),
        arguments([0] * 33 + [2, 0, 1], rest=0),
        arguments([4, 9], depth=13),
    ):
        kernel.check(*given, units=0)


def test_one_groups_infinities_stay_out_of_another_ones_sum():
    def sums(a, b, ends):
        return torch._grouped_mm(a.T, b, ends)

    a, ends = whole(80, 64), torch.tensor([8, 72], dtype=torch.int32)
    b = torch.cat([whole(8, 64), torch.full((72, 64), torch.inf, dtype=torch.bfloat16)])
    assert torch.equal(generated(sums, a, b, ends)(a, b, ends)[0], a[:8].T @ b[:8])


@pytest.mark.parametrize("form", ["cpu-tuned", pytest.param("hip-baseline", marks=IN_A_CAMPAIGN)])
def test_other_targets_sum_plainly(form):
    given = arguments([3, 0, 6], depth=8)
    Traced(ragged_products, given).kernel(form).check(*given, units=0)


@pytest.mark.parametrize("form", ["hip-tuned", ON_A_GPU])
def test_the_counting_sort_is_stable(form):
    def sort(keys, like):
        return group(keys, like.shape[0])

    kernel = Traced(sort, (torch.zeros(9, dtype=torch.int64), torch.zeros(3)), "hip").kernel(form)
    for size, count in ((2, 2), (700, 70), (4500, 300)):
        kernel.check(torch.randint(-1, count + 1, (size,)), torch.zeros(count))


@IN_A_CAMPAIGN
@pytest.mark.needs("nvcc")
def test_a_reference_with_pytorchs_own_operator_passes_the_judge(tmp_path):
    def layer(x, keys, w):
        order, position, ends = group(keys % w.shape[0], w.shape[0])
        return torch._grouped_mm(x[order], w.mT, ends).relu()[position]

    kernel = generated(layer, whole(90, 64), torch.randint(4, (90,)), whole(4, 72, 64))
    assert (verdict := judged(kernel, kernel.source, tmp_path)).passed, verdict.failure
    assert_clean_under_nvcc(kernel.source, "sm_90a", tmp_path)
