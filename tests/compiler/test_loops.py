"""A loop over a dim stays a loop, whose length is given at run time."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import IN_A_CAMPAIGN, ON_A_GPU, Traced, assert_close, random_schedule, target_for
from torch import nn
from torch._higher_order_ops.scan import scan

from kernwright import Unsupported
from kernwright.compiler.ir.loop import Boundary, CoupledRecurrence, Recurrence
from kernwright.compiler.lowering.plan import make_plan
from kernwright.problem.abi import Status

pytestmark = pytest.mark.needs("g++")


def steps_of(traced, kind):
    program = make_plan(traced.graph, target_for("cpu")).program
    return [step for step in program.steps if isinstance(step, kind)]


def gated(a, x, state):
    """Forwards into a list, backwards into a tensor, and with a state that is an argument."""
    h, total, hs = 0, 0, []
    for t in range(x.shape[1]):
        h = a[:, t].sigmoid() * h + x[:, t]
        total = total + x[:, t] / 2
        hs.append(h)
    out = torch.empty_like(x)
    for t in reversed(range(len(x[0]))):
        state.mul_(0.5).add_(a[:, t].tanh() / (t + 1))
        out[:, t] = state
    return torch.stack(hs, 1), h, total, out


def selective_scan(u, dt, a, b, c):
    dt, a = F.softplus(dt), -a.exp()
    h, ys = u.new_zeros(u.shape[0], *a.shape), []
    for t in range(u.shape[1]):
        h = (dt[:, t, :, None] * a).exp() * h + (dt[:, t] * u[:, t])[..., None] * b[:, t, None]
        ys.append((h * c[:, t, None]).sum(-1))
    return torch.stack(ys, 1)


def delta_rule(v, beta, q, k):
    state, outputs = v.new_zeros(*v[:, 0].shape, k.shape[-1]), []
    for q_t, k_t, v_t, beta_t in zip(*(x.unbind(1) for x in (q, k, v, beta)), strict=False):
        k_t = k_t[:, None] / math.sqrt(k.shape[-1])
        error = v_t - (state * k_t).sum(-1)
        state = state + (beta_t.sigmoid() * error)[..., None] * k_t * 0.5
        outputs.append((state * q_t[:, None]).sum(-1, keepdim=True))
    return torch.cat(outputs, -1), state


def recurrences(u, dt, a, b, c, state):
    return gated(dt, u, state), selective_scan(u, dt, a, b, c), delta_rule(u, dt, b, c)


def sequences(batch, length, width, size):
    shapes = [(batch, length, width)] * 2 + [(width, size)] + [(batch, length, size)] * 2 + [(batch, width)]
    return tuple(map(torch.randn, shapes))


@pytest.fixture(scope="module")
def traced():
    return Traced(recurrences, sequences(2, 4, 40, 12))


def test_each_recurrence_is_one_kernel_of_any_length(traced):
    assert len(steps_of(traced, Recurrence)) == 4 and not steps_of(traced, Boundary)
    assert not any(each.condition.rhs.is_Integer for each in traced.graph.problem.constraints)


@pytest.mark.parametrize("form", ["cpu-tuned", "hip-tuned", ON_A_GPU])
def test_recurrences_match_eager_at_other_sizes(traced, form):
    kernel = traced.kernel(form, choose=random_schedule(random.Random(2)) if form == "hip-tuned" else None)
    for sizes in ((2, 21, 40, 12), (1, 1, 1, 1), (3, 37, 5, 70)):
        kernel.check(*sequences(*sizes), units=64)


@pytest.mark.parametrize("form", [pytest.param("hip-tuned", marks=IN_A_CAMPAIGN), ON_A_GPU])
def test_a_long_linear_recurrence_with_a_small_state_is_a_scan(form):
    traced = Traced(selective_scan, sequences(1, 600, 3, 4)[:5], "cuda")
    kernel = traced.kernel(form, rewrites=True)
    assert "is a scan over chunks of time" in kernel.source
    for length in (203, 5):
        kernel.check(*sequences(1, length, 5, 3)[:5], units=64)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 10, batch_first=True, bidirectional=True, proj_size=4)
        self.gru, self.rnn = nn.GRU(8, 9), nn.RNN(9, 5, nonlinearity="relu", bias=False)

    def forward(self, x):
        x, (h, c) = self.lstm(x)
        x, last = self.gru(x.transpose(0, 1))
        return self.rnn(x), h, c, last


@pytest.mark.parametrize("form", ["cpu-baseline", pytest.param("hip-tuned", marks=IN_A_CAMPAIGN), ON_A_GPU])
def test_recurrent_layers_take_any_length(form):
    kernel = Traced(Layers().eval(), (torch.randn(3, 2, 6),)).kernel(form)
    for shape in ((3, 7, 6), (1, 1, 6), (2, 12, 6)):
        kernel.check(torch.randn(shape), units=64)


def handwritten_cells(x, w, u, transitions):
    """A gated cell whose size is a dim, and a Viterbi pass, whose reduction is a maximum.

    Only the products with the state stay in the loop: not that with `x`, and not the projection.
    """
    h = best = torch.zeros_like(x[0])
    hs = []
    for t in range(len(x)):
        gate = (torch.cat([x[t], h], 1) @ torch.cat([u, w])).sigmoid()
        h = gate * h + (1 - gate) * F.linear(h, u).tanh()
        hs.append((h @ transitions).relu())
    for t in reversed(range(len(x))):
        best = (best[:, None] + transitions).amax(-1) + x[t]
    return torch.stack(hs), best


def cell_inputs(length, batch, units):
    return torch.randn(length, batch, units), *(torch.randn(units, units) / units**0.5 for _ in range(3))


@pytest.mark.parametrize("form", ["hip-tuned", ON_A_GPU])
def test_a_state_times_a_matrix_stays_on_the_chip(form):
    traced = Traced(handwritten_cells, cell_inputs(5, 3, 21))
    steps = make_plan(traced.graph, target_for(form.split("-")[0])).program.steps
    assert [type(step) for step in steps if isinstance(step, Boundary | Recurrence)] == [
        CoupledRecurrence
    ] * 2
    kernel = traced.kernel(form)
    for sizes in ((5, 3, 21), (1, 1, 1), (4, 2, 7), (3, 2, 70)):
        kernel.check(*cell_inputs(*sizes), units=64)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "units", "batch"), [(nn.LSTM, 256, 10), (nn.GRU, 100, 1), (nn.RNN, 500, 40)]
)
def test_a_cluster_shares_a_recurrent_layer(layer, units, batch):
    module = layer(8, units, num_layers=2, bidirectional=True).eval()
    traced = Traced(module, (torch.randn(9, batch, 8),))
    for choose in (None, random_schedule(random.Random(units))):
        kernel = traced.kernel("cuda-tuned", choose=choose)
        assert "kw::SharedState" in kernel.source
        for length in (1, 2, 77):
            kernel.check(torch.randn(length, batch, 8), units=64)


def scanned(x, offset, shift):
    last, sums = scan(
        lambda h, row: (h * 0.5 + row, h + shift // 4), x[offset], x[: offset + 1], reverse=True
    )
    return last, sums


@IN_A_CAMPAIGN
def test_scan_with_integers_that_may_be_zero_or_negative():
    kernel = Traced(scanned, (torch.randn(7, 3), 4, 5)).kernel("cpu-tuned")
    assert "run_recurrence" in kernel.source
    for offset, shift in ((8, -7), (0, 0)):
        x = torch.randn(9, 2)
        h, sums = x[offset], []
        for row in x[: offset + 1].flip(0):
            h, sums = h * 0.5 + row, [h + shift // 4, *sums]
        assert_close(kernel(x, offset, shift), (h, torch.stack(sums)))
    assert kernel.run(x, -1, 0)[0] == Status.BAD_DIMS


def independent(x, w):
    out = torch.zeros(x.shape[0], x.shape[1], w.shape[1])
    for b, rows in enumerate(x):
        for t in range(len(rows)):
            out[b, t] = rows[: t + 1].mean(0).softmax(0) @ w + b
    return out


def test_iterations_that_share_nothing_run_at_once():
    traced = Traced(independent, (torch.randn(3, 5, 8), torch.randn(8, 4)))
    assert not steps_of(traced, Boundary | Recurrence)
    traced.kernel("cpu-tuned").check(torch.randn(4, 9, 3), torch.randn(3, 6))


def reads_its_output(x, y):
    h = x.flip(0)
    for t in range(len(x)):
        h[t] += x[t].sigmoid() * h[t - 1]  # The first step reads the last row.
    for t in range(y.shape[1] - 3, -1, -1):
        y[:, t] = y[:, t + 1] / 2 - y[:, t + 2] / 3 + y[:, t]
    z = h.clone()
    for t in range(len(z) - 1):
        z[t] -= z[t + 1]
    return h, z


def test_a_loop_that_reads_its_output_back_is_a_recurrence():
    traced = Traced(reads_its_output, (torch.randn(5, 3), torch.randn(4, 7)))
    assert len(steps_of(traced, Recurrence)) == 2 and not steps_of(traced, Boundary)
    kernel = traced.kernel("cpu-tuned")
    for length in (2, 40):
        kernel.check(torch.randn(length, 19), torch.randn(3, length + 1), units=16)


def special_first(x):
    h = x[0]
    for t in range(len(x)):
        h = h * 2 if t == 0 else h + x[t]
    return h


def counts_its_list(x):
    hs = [x[t] * 2 for t in range(len(x))]
    return torch.stack(hs).sum(0) / len(hs)


def counts_in_python(x):
    h, seen = x[0], 0
    for row in x:
        seen += 1  # noqa: SIM113
        h = h + row if seen < 5 else h - row
    return h


def two_steps_back(x):
    a, b = x[0], x[1]
    for t in range(len(x)):
        a, b = b, a + x[t]
    return b


def leaves_early(x):
    h = x[0]
    for row in x:
        h = h * row
        break
    return h


def starts_from_nothing(x):
    h, hs = None, []
    for row in x.unbind(0):
        h = row.tanh() if h is None else h * 0.5 + row
        hs.append(h)
    return torch.stack(hs)


def test_a_first_iteration_may_differ():
    kernel = Traced(lambda x: (special_first(x), starts_from_nothing(x)), (torch.randn(5, 3),)).kernel(
        "cpu-baseline"
    )
    for length in (2, 40):
        kernel.check(torch.randn(length, 4))
    assert not kernel.traced.admits(torch.randn(1, 4))


def alternates(x):
    h = x[0]
    for t in range(len(x)):
        h = h + x[t] if t % 2 else h * x[t]
    return h


def test_a_loop_that_python_steers_is_unrolled_and_says_so():
    functions = [alternates, counts_its_list, counts_in_python, two_steps_back, leaves_early]
    xs = torch.randn(5, 5, 3).unbind()
    traced = Traced(lambda *xs: [f(x) for f, x in zip(functions, xs, strict=True)], xs)
    assert sum("is unrolled, since" in each.reason for each in traced.graph.problem.constraints) == 5
    traced.kernel("cpu-baseline").check(*xs)
    assert "range" not in globals() and globals()["math"] is math


@IN_A_CAMPAIGN
def test_a_loop_too_long_to_unroll_is_refused_with_the_reason():
    with pytest.raises(Unsupported, match="Python needs the value of its variable at line") as refusal:
        Traced(alternates, (torch.randn(50_000, 3),)).kernel("cpu-baseline")
    assert "range(len(x))" in refusal.value.line.text


@IN_A_CAMPAIGN
def test_a_long_loop_of_a_fixed_length_is_kept():
    def smoothed(x):
        h = torch.zeros_like(x[0])
        for t in range(0, 200, 2):
            h = (h + x[t]).tanh()
        return h

    assert steps_of(Traced(smoothed, (torch.randn(200, 3),)), Recurrence)
