"""Each element's bound, and the choices that are free, with PyTorch programs in the place of kernels."""

import dataclasses
import functools
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernwright
from kernwright.judge.compare import Comparison
from kernwright.judge.evidence import weakness
from kernwright.judge.expectation import expect
from kernwright.judge.inputs import Draw
from kernwright.judge.records import Fault
from kernwright.judge.reference import Arguments
from kernwright.judge.reruns import operand_types
from kernwright.judge.trials import Trials
from kernwright.problem.read import problem_from_callable

aten = torch.ops.aten


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, generator=generator).to(device, dtype)


class Bench:
    """One trial of a function, on exactly these tensors."""

    def __init__(self, function, *tensors):
        self.tensors = tensors
        self.problem = problem = problem_from_callable(function, tensors).problem
        study = Trials(problem, str(tensors[0].device), seed=0).study
        inputs = [tensor.name for tensor in problem.tensors if tensor.access != "out"]
        self.reference = study.reference
        self.arguments = Arguments(problem.dims, dict(zip(inputs, tensors, strict=True)), {}, 0xFF)
        self.expectation = expect(study, self.arguments, is_ordinary=True)

    def compared(self, rival):
        results = rival(*self.tensors)
        results = results if isinstance(results, tuple) else (results,)
        comparison = Comparison(self.reference, self.expectation)
        comparison.require_equal(dict(zip((t.name for t in self.problem.outputs), results, strict=True)))
        return comparison

    def passes(self, rival):
        try:
            self.compared(rival)
        except Fault:
            return False
        return True


def plain_sum(x):
    """Left to right, rounding at every step."""
    return torch.from_numpy(x.cpu().numpy().cumsum(-1, dtype="float32")[..., -1:].copy()).to(x.device)


def plain_softmax(x):
    weights = (x - x.amax(-1, True)).exp()
    return weights / plain_sum(weights)


def test_a_sentinel_widens_no_other_elements_bound(randn):
    bench = Bench(lambda x, mask: (x * 0.1).masked_fill(mask, -1e9), randn(64, 64), randn(64, 64) > -2)
    assert bench.passes(lambda x, mask: (x / 10).masked_fill(mask, -1e9))
    assert not bench.passes(lambda x, mask: (x * 0.100001).masked_fill(mask, -1e9))


def test_a_row_of_outliers_widens_no_other_rows_bound(randn):
    x, w = randn(32, 256), randn(256, 48)
    x[3] *= 1e8
    bench = Bench(torch.mm, x, w)
    assert bench.passes(lambda x, w: x.flip(1) @ w.flip(0))
    is_outlier = torch.arange(32, device=x.device)[:, None] == 3
    assert not bench.passes(lambda x, w: torch.where(is_outlier, x @ w, x.half().float() @ w))


def test_a_small_element_is_held_to_its_own_size(randn):
    bench = Bench(lambda x: x.softmax(-1), 6 * randn(8, 512))
    assert bench.passes(lambda x: plain_softmax(x.flip(-1)).flip(-1))
    assert not bench.passes(lambda x: F.threshold(x.softmax(-1), 1e-12, 0))


def test_a_fused_multiply_add_passes_but_may_not_make_a_nan(randn):
    a = randn(4096)

    def fused(a, b):
        return (a.double() * a - (b * b)).float()

    assert Bench(lambda a, b: a * a - b * b, a, a.clone()).passes(fused)
    assert not Bench(lambda a, b: (a * a - b * b).sqrt(), a, a.clone()).passes(
        lambda a, b: fused(a, b).sqrt()
    )


def test_terms_may_be_added_in_another_order(randn):
    bench = Bench(lambda a, b, c: a + b + c, randn(50000), randn(50000), randn(50000))
    assert bench.passes(lambda a, b, c: a + (b + c))


def test_a_plain_loop_passes_where_its_roundings_all_go_one_way(randn):
    padded, spiked = randn(2, 30000), randn(2, 30000)
    padded[:, 50:] = 0
    spiked[:, :3] = 16
    for x in (padded, spiked, 1e-3 * randn(2, 30000)):
        assert Bench(lambda x: x.softmax(-1), x).passes(plain_softmax)


def test_a_long_mean_shows_a_bias_and_an_exact_sum_one_term(randn):
    x = randn(2**20)
    bench = Bench(lambda x: (x * x).mean(), x)
    assert bench.passes(lambda x: (x * x).view(64, -1).sum(1).sum() / len(x))
    assert not bench.passes(lambda x: (x * x).mean() * 1.001)
    ones = (x > 0.8).float()
    ones[-1] = 1
    exact = Bench(lambda x: (x * x).mean(), ones)
    assert exact.passes(lambda x: plain_sum(x * x)[0] * (1 / len(x)))
    assert not exact.passes(lambda x: x[:-1].sum() / len(x))


def test_only_the_rows_in_doubt_are_rerun_and_each_keeps_its_own_bound(randn):
    def rms_norm(x, scale=1.0):
        return (x.float() * (x.float().square().mean(-1, True) * scale).rsqrt()).bfloat16()

    bench = Bench(lambda x: rms_norm(x), randn(3, 700, 1024, dtype=torch.bfloat16))
    assert bench.passes(lambda x: rms_norm(x, 1 + 2**-22))
    wrong = rms_norm(*bench.tensors)
    wrong[2, 600, 5] *= 1.04
    with pytest.raises(Fault, match=r"\[2, 600, 5\]"):
        bench.compared(lambda x: wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deep_network_keeps_a_bound_that_tells(randn, dtype):
    def network(x, w, skipped=None, cast=lambda x: x):
        for layer in range(12):
            if layer != skipped:
                x = cast(x + F.gelu(F.layer_norm(x, (32,)) @ w[layer]) / 4)
        return x

    bench = Bench(lambda x, w: network(x, w), randn(16, 32, dtype=dtype), randn(12, 32, 32, dtype=dtype) / 6)
    compared = bench.compared(
        lambda x, w: network(x.double(), w.double(), cast=lambda x: x.to(dtype).double()).to(dtype)
    )
    assert weakness("out", *compared.evidence.values()) is None
    assert not bench.passes(functools.partial(network, skipped=5))


def test_an_index_may_differ_after_any_sound_rounding(randn):
    def nearest(x, c):
        return (x.square().sum(1, True) - 2 * x @ c.T + c.square().sum(1)).argmin(1)

    bench = Bench(nearest, 1000 + randn(256, 16), 1000 + randn(50, 16))
    assert bench.passes(lambda x, c: nearest(x.flip(1), c.flip(1)))
    bench = Bench(nearest, randn(256, 16), randn(50, 16))
    assert not bench.passes(lambda x, c: nearest(x.bfloat16().float(), c * 1.05))


def test_a_router_in_halves_may_choose_either_of_two_near_experts(randn):
    def route(x, w, table, logits=torch.mm):
        weights, experts = logits(x, w).softmax(-1).topk(4)
        return experts, (weights[..., None] * table[experts]).sum(1).bfloat16()

    tensors = (randn(*shape, dtype=torch.bfloat16) / 2 for shape in [(2000, 64), (64, 32), (32, 4)])
    bench = Bench(lambda x, w, table: route(x, w, table), *tensors)
    assert bench.passes(functools.partial(route, logits=lambda x, w: (x @ w).float()))
    assert not bench.passes(functools.partial(route, logits=lambda x, w: x[:, 1:] @ w[1:]))
    assert not bench.passes(lambda *given: (route(*given)[0][:, [0, 1, 2, 2]], route(*given)[1]))


def test_what_follows_an_unstable_sort_may_take_its_ties_in_any_order(randn):
    def ranked(keys, values, **options):
        return values.gather(1, keys.sort(dim=1, **options)[1])[:, 40]

    def last_first(keys, values):
        return ranked(keys.flip(1), values.flip(1), stable=True)

    tensors = randn(16, 100).round(), randn(16, 100)
    assert Bench(lambda keys, values: ranked(keys, values), *tensors).passes(last_first)
    assert not Bench(lambda keys, values: ranked(keys, values, stable=True), *tensors).passes(last_first)


def test_the_order_of_ties_may_decide_what_is_masked(randn):
    def nucleus(logits, **options):
        ordered, order = logits.sort(dim=-1, **options)
        is_dropped = ordered.softmax(-1).cumsum(-1) <= 0.1
        return logits.masked_fill(is_dropped.scatter(1, order, is_dropped), -math.inf)

    bench = Bench(lambda logits: nucleus(logits), randn(4, 100).round())
    assert bench.passes(lambda logits: nucleus(logits.flip(1), stable=True).flip(1))
    assert not bench.passes(lambda logits: logits.masked_fill(logits < 1.5, -math.inf))


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def causal_by_rows(q, k, v):
    """It never reads what is masked."""
    q, k, wide = q.float() * q.shape[-1] ** -0.5, k.float(), v.float()
    rows = [
        (q[..., [i], :] @ k[..., : i + 1, :].mT).softmax(-1) @ wide[..., : i + 1, :]
        for i in range(q.shape[-2])
    ]
    return torch.cat(rows, -2).to(v.dtype)


def with_backend(backend, *tensors):
    with sdpa_kernel(backend):
        return causal(*tensors)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("batch", [(2,), (1, 2)], ids=["math", "fused"])
@pytest.mark.sampled
def test_what_is_masked_may_be_skipped_or_multiplied(randn, device, batch, special):
    q, k, v = (randn(*batch, 160, 64, dtype=torch.bfloat16) for _ in range(3))
    k[..., 0, 150, 3] = v[..., 1, 140, 5] = special
    bench = Bench(causal, q, k, v)
    backends = [SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * (len(batch) == 2)]
    if device != "cpu" and len(batch) == 2:
        backends += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    for rival in (causal_by_rows, *(functools.partial(with_backend, backend) for backend in backends)):
        bench.compared(rival)
    assert not bench.passes(lambda q, k, v: causal_by_rows(q, k, v.nan_to_num(0, 0, 0)))
    assert not bench.passes(lambda q, k, v: causal_by_rows(q, k, v.roll(1, -1) * 0 + v))


def test_a_nan_under_a_zero_weight_is_free_and_any_other_is_kept(randn):
    x, weights = randn(8, 20), randn(8, 20).relu()
    x[:, 7] = math.nan
    bench = Bench(lambda x, weights: (x * weights).sum(1), x, weights)
    assert bench.passes(lambda x, weights: torch.where(weights == 0, 0, x * weights).sum(1))
    assert not bench.passes(lambda x, weights: (x * weights).nansum(1))


def test_one_special_value_stands_for_another_only_after_a_sum(randn):
    g, y = randn(4, 50), randn(4, 50).softmax(-1)
    g[1, 3] = math.inf

    def factored(g, y):
        return y * (g - (g * y).sum(1, True))

    def multiplied_out(g, y):
        return y * g - (y[:, :, None] * (g * y - y + y)[:, None]).sum(2) + 0 * (g * y).sum(1, True)

    assert Bench(factored, g, y).passes(multiplied_out)
    assert Bench(multiplied_out, g, y).passes(factored)
    assert not Bench(factored, g, y).passes(lambda g, y: factored(g.nan_to_num(0, 1), y))
    assert not Bench(lambda g, y: g + y, g, y).passes(lambda g, y: g + y + 0 * g)


def test_a_half_that_overflows_is_seen_by_a_test_of_finiteness(randn):
    a, b = (randn(500).clamp(-2, 2).mul(3e4).half() for _ in range(2))
    bench = Bench(lambda a, b: (a + b).nan_to_num(), a, b)
    assert bench.passes(lambda a, b: (a.float() + b).half().nan_to_num())
    assert not bench.passes(lambda a, b: (a.float() + b).nan_to_num().half())
    assert not Bench(lambda a, b: (a + b).isfinite(), a, b).passes(lambda a, b: (a.float() + b).isfinite())


def test_a_product_on_the_edge_of_a_halfs_range_may_overflow(device):
    x = torch.tensor([[65504, 15.99, 0, 0]] * 3, device=device).half()
    bench = Bench(lambda x, w: F.gelu(x @ w), x, -torch.ones(4, 2, device=device).half())
    assert bench.passes(lambda x, w: F.gelu(((x.float() @ w.float()) * (1 + 2**-22)).half()))


def test_a_half_product_may_round_before_its_bias(device):
    x, w, bias = (
        torch.tensor(each, device=device).bfloat16() for each in ([[256, 1]] * 2, [[1, 1]] * 3, [-1] * 3)
    )
    assert Bench(lambda x, w, bias: F.linear(x, w, bias), x, w, bias).passes(
        lambda x, w, bias: x @ w.T + bias
    )


def test_a_sum_near_the_kink_of_a_relu_may_fall_on_either_side(randn):
    x = randn(20000, 8)
    x[:, 0] -= x.sum(1)
    assert Bench(lambda x: x.sum(1).relu(), x).passes(lambda x: plain_sum(x.flip(1))[:, 0].relu())


def test_an_integer_on_its_step_may_be_the_poison_or_the_end_of_its_range(randn):
    x = randn(3000).abs() + 1
    assert Bench(lambda x: (x / -7 * (7 / x)).long(), x).passes(lambda x: torch.full_like(x, -1).long())
    codes = Bench(lambda x: (x / (x / 127)).round().to(torch.int8), x.bfloat16().clamp(max=1.1))
    assert codes.passes(lambda x: (x.float() / (x / 127)).round().clamp(max=127).to(torch.int8))


def test_a_fused_recurrent_layer_may_be_computed_step_by_step(randn, device):
    torch.manual_seed(0)
    layer = torch.nn.LSTM(8, 16).to(device).requires_grad_(False)

    def fused(x, *weights):
        state = [x.new_zeros(1, x.shape[1], 16)] * 2
        return torch.lstm(x, state, weights, True, 1, 0.0, False, False, False)[0]

    def stepped(x, from_input, from_state, *biases):
        h = c = x.new_zeros(x.shape[1], 16)
        steps = []
        for row in x:
            i, f, g, o = (row @ from_input.T + h @ from_state.T + sum(biases)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * (2 * (2 * g).sigmoid() - 1)
            steps.append(h := o.sigmoid() * c.tanh())
        return torch.stack(steps)

    bench = Bench(lambda x, a, b, c, d: fused(x, a, b, c, d), 100 * randn(5, 20, 8), *layer.parameters())
    assert bench.passes(stepped)
    assert not bench.passes(lambda x, *weights: stepped(x, *weights[:3]))


def test_sharing_an_inputs_memory_does_not_make_it_an_output(randn):
    def shared(x):
        x.new_empty(0).set_(x.untyped_storage())
        return x + 1

    assert [tensor.access for tensor in Bench(shared, randn(4, 8)).problem.tensors] == ["in", "out"]


def test_a_trials_inputs_are_freed_without_the_collector(randn):
    bench = Bench(lambda x: x.softmax(-1) - 1, randn(4, 8))
    gc.disable()
    try:
        x = randn(4, 8)
        alive = weakref.ref(x)
        bench.reference.oracle(dataclasses.replace(bench.arguments, tensors={"x": x}))
        del x
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_that_is_rerun_in_pieces_keeps_its_bounds(randn, dtype, monkeypatch):
    monkeypatch.setattr("kernwright.judge.pieces.PIECE_ELEMENTS", 100)
    tensors = (randn(*shape, dtype=dtype) for shape in [(9, 64), (600, 64), (600,)])
    bench = Bench(lambda x, w, bias: F.linear(x, w, bias), *tensors)
    assert bench.passes(lambda x, w, bias: x.flip(1) @ w.flip(1).T + bias)
    assert not bench.passes(lambda x, w, bias: x @ w.T + bias * (1 + 200 * torch.finfo(dtype).eps))


def attention(q, k, v, rounded=lambda weights: weights, result=torch.bfloat16):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    weights = (scores - scores.amax(-1, True)).exp()
    return (rounded(weights).float() @ v.float() / weights.sum(-1, True)).to(result)


def test_operands_may_round_only_between_halves(randn):
    def flash(*tensors, **options):
        return attention(*tensors, rounded=torch.Tensor.bfloat16, **options)

    def coarse(weights):
        return weights.to(torch.float8_e4m3fn)

    q, k, v = (randn(2, 96, 32, dtype=torch.bfloat16) for _ in range(3))
    bench = Bench(lambda q, k, v: attention(q, k, v), q, k, v)
    assert operand_types(bench.reference, bench.arguments) == {1: torch.bfloat16}
    assert bench.passes(flash)
    assert not bench.passes(functools.partial(attention, rounded=coarse))
    to_fp32 = Bench(lambda q, k, v: attention(q, k, v, result=torch.float32), q, k, v)
    assert not to_fp32.passes(functools.partial(flash, result=torch.float32))
    assert not Bench(lambda q, k, v: attention(q, k, v), q.float(), k, v).passes(flash)


def test_weights_that_the_reference_casts_may_round_before_their_division(randn):
    def cast(q, k, v):
        weights = (q @ k.mT * 0.25).softmax(-1, dtype=torch.float32).to(v.dtype)
        # A reshape that copies, as einsum makes them.
        return weights.mT.flatten(1).view(weights.shape).mT @ v

    def flash(rounded):
        return functools.partial(attention, rounded=rounded)

    # Whole numbers give exact scores, so nothing rounds before the weights.
    q, k, v = (randn(2, 24, 16, dtype=torch.bfloat16).round() for _ in range(3))
    bench = Bench(cast, q, k, v)
    assert bench.passes(flash(torch.Tensor.bfloat16)) and bench.passes(attention)
    assert not bench.passes(flash(lambda weights: weights.to(torch.float8_e4m3fn)))
    assert not Bench(cast, q.float(), k.float(), v).passes(flash(torch.Tensor.bfloat16))


def test_the_reported_error_is_relative_to_its_element(randn):
    bench = Bench(lambda x: x.softmax(-1), randn(2, 65536, dtype=torch.bfloat16))
    assert 2**-9 < bench.compared(lambda x: x.softmax(-1)).relative_error < 1.01 * 2**-8


def rms_norm_gradient(gradient, x, weight, scale):
    wide, scale = (gradient * weight).float(), scale.float()
    inner = (wide * x.float()).sum(-1, True) * scale**3 / -x.shape[-1]
    return (wide * scale + inner * x.float()).bfloat16(), (gradient * (x.float() * scale).bfloat16()).sum(0)


def softmax_gradient(gradient, y):
    return aten._softmax_backward_data(gradient.float(), y.float(), -1, torch.float32).bfloat16() / 8


def cross_entropy_gradient(gradient, y):
    return aten._log_softmax_backward_data(gradient.float(), y.float(), -1, torch.float32).bfloat16()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (causal, [(2, 4, 128, 64)] * 3),
        (causal, [(2, 32, 16)] * 3),
        (softmax_gradient, [(512, 128)] * 2),
        (cross_entropy_gradient, [(512, 1000)] * 2),
        (rms_norm_gradient, [(512, 256), (512, 256), (256,), (512, 1)]),
        (lambda x, w: (x @ w).softmax(-1).topk(2), [(4096, 256), (256, 16)]),
    ],
    ids=["fused attention", "attention", "softmax", "cross entropy", "rms norm", "router"],
)
def test_generated_kernels_in_halves_pass_on_a_device(function, shapes):
    tensors = tuple(torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    got, wanted = kernwright.compile(function, tensors, budget=0)(*tensors), function(*tensors)
    got, wanted = (each[0] if isinstance(each, tuple) else each for each in (got, wanted))
    torch.testing.assert_close(got, wanted, rtol=0.05, atol=0.05 * float(wanted.abs().max()))


def test_an_fp8_result_may_differ_only_beside_a_tie():
    def quantize(x, scale):
        return (x / scale).to(torch.float8_e4m3fn)

    def one_code_off(x, scale):
        codes = quantize(x, scale).view(torch.uint8)
        codes[3, 5] -= 1
        return codes.view(torch.float8_e4m3fn)

    def truncating(x, scale):
        return ((x / scale).view(torch.int32) & -(1 << 20)).view(torch.float32).to(torch.float8_e4m3fn)

    torch.manual_seed(0)
    x, scale = torch.randn(64, 512).bfloat16().float(), torch.full((64, 1), 3.0) / 32
    x[3, 5] = 3  # A power of two comes out, below which the codes lie closer.
    bench = Bench(quantize, x, scale)
    assert bench.passes(lambda x, scale: (x * (1 / scale)).to(torch.float8_e4m3fn))
    assert not bench.passes(one_code_off)
    assert not bench.passes(truncating)
    assert not Bench(lambda x: x.to(torch.float8_e4m3fn), x).passes(
        lambda x: (x * 1.0001).to(torch.float8_e4m3fn)
    )


def test_only_a_product_for_tensor_cores_gets_their_error():
    def scaled(a, b, dtype=torch.float32):
        return torch._scaled_mm(a, b.t(), torch.ones(()), torch.ones(()), out_dtype=dtype)

    def spelt(a, b):
        return a.float() @ b.float().t()

    def erring(by):
        return lambda a, b: spelt(a, b) + by * 16

    torch.manual_seed(0)
    a, b = (torch.randn(32, 256).to(torch.float8_e4m3fn) for _ in range(2))
    bench = Bench(lambda a, b: scaled(a, b), a, b)
    assert bench.passes(erring(2**-11))
    assert not bench.passes(erring(2**-6))
    assert not bench.passes(lambda a, b: spelt(a[:, :-1], b[:, :-1]))
    assert not Bench(spelt, a, b).passes(erring(2**-11))
    assert Bench(lambda a, b: spelt(a, b).half(), a, b).passes(lambda a, b: erring(2**-11)(a, b).half())


def test_every_bit_of_a_packed_input_is_drawn():
    def unpack(words, codes, counts):
        return (words >> 28 & 15) + torch.arange(16)[(codes >> 4).long()] + counts

    tensors = [torch.zeros(4, 256, dtype=dtype) for dtype in (torch.int32, torch.uint8, torch.int32)]
    problem = problem_from_callable(unpack, tensors).problem
    study = Trials(problem, "cpu", seed=0).study
    drawn = study.maker.tensors(Draw.at(problem.dims, "normal"))
    assert len((drawn["words"] >> 28).unique()) == len((drawn["codes"] >> 4).unique()) == 16
    assert drawn["counts"].abs().max() <= 100


def test_a_long_loop_is_held_to_a_few_units_without_disturbing_each_operator(randn, monkeypatch):
    def gated(a, x, gate=torch.sigmoid):
        h, out = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            out.append(h := gate(a[t]) * h + x[t])
        return torch.stack(out)

    bench = Bench(gated, randn(400, 50), randn(400, 50))
    with monkeypatch.context() as patch:
        patch.delattr("kernwright.judge.reruns.Disturbed")
        assert bench.passes(functools.partial(gated, gate=lambda a: a.exp() / (1 + a.exp())))
    monkeypatch.setattr("kernwright.judge.reruns._MOST_RUNS", 4)
    assert not bench.passes(functools.partial(gated, gate=lambda a: a.sigmoid() * (1 + 4e-6)))
