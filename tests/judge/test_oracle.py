"""The bound, tried with other PyTorch programs in the place of kernels: sound ones pass, faulty ones fail."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from kernwright.errors import BadInput
from kernwright.judge.compare import Comparison
from kernwright.judge.evidence import weakness
from kernwright.judge.inputs import SPECIAL
from kernwright.judge.noise import Disturbed
from kernwright.judge.operators import Undefined, require_defined
from kernwright.judge.oracle import Oracle
from kernwright.judge.records import Fault
from kernwright.judge.trials import Trials


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def first_fault(problem, rival, device="cpu"):
    trials = Trials(problem, device, seed=0)
    draws = [draw for draw in trials.small_draws(2**13) if draw.values not in SPECIAL]
    chosen = [
        *filter(None, map(trials.optional, draws)),
        trials.main(problem.dims),
        trials.main(problem.dims, 1),
    ]
    assert len(chosen) > 4
    for trial in chosen:
        results = rival(*(tensor.clone() for tensor in trial.expectation.arguments.tensors.values()))
        results = results if isinstance(results, tuple) else (results,)
        outputs = {tensor.name: result for tensor, result in zip(problem.outputs, results, strict=True)}
        try:
            Comparison(trials.study.reference, trial.expectation).require_equal(outputs)
        except Fault as fault:
            return f"{fault} at {trial.draw.dims}, {trial.description}"
    return None


def plain_sum(x):
    """Left to right, rounding at every step."""
    sums = x.cpu().numpy().cumsum(-1, dtype="float32")
    return torch.from_numpy(sums[..., -1:].copy()).to(x.device)


def two_pass_norm(x, epsilon=1e-5):
    centred = x - plain_sum(x) / x.shape[-1]
    return centred * (plain_sum(centred * centred) / x.shape[-1] + epsilon).rsqrt()


def one_pass_norm(x):
    return (x - x.mean(-1, True)) * ((x * x).mean(-1, True) - x.mean(-1, True) ** 2 + 1e-5).rsqrt()


def last_argmax(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def sort_ties_reversed(x):
    values, indices = x.flip(-1).sort(dim=-1, stable=True)
    return values, x.shape[-1] - 1 - indices


def rms_norm(x, epsilon):
    return x * ((x * x).mean(-1, True) + epsilon).rsqrt()


NORM = "F.layer_norm(x, x.shape[-1:])"
SOUND = {
    "plain sum": ("x.sum(-1, True)", plain_sum),
    "one sum of everything": ("x.sum()", lambda x: plain_sum(x.flatten())[0]),
    "two-pass norm": (NORM, two_pass_norm),
    "a mean that cancels": (f"{NORM}.mean(-1)", lambda x: two_pass_norm(x).mean(-1)),
    "division by a sum near zero": ("x / x.sum(-1, True)", lambda x: x / plain_sum(x)),
    "default epsilon": ("F.rms_norm(x, x.shape[-1:])", lambda x: rms_norm(x, 2**-23)),
    "gelu by erfc": ("F.gelu(x)", lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2))),
    "tanh by exp": ("x.tanh()", lambda x: 1 - 2 / ((2 * x).exp() + 1)),
    "log-softmax by logsumexp": ("x.log_softmax(-1)", lambda x: x - x.logsumexp(-1, True)),
    "floor at a step": ("(x * 1000 / 7).floor()", lambda x: (x * (1000 / 7)).floor()),
    "threshold after a sum": ("x.cumsum(-1) / 3 > x / 3", lambda x: x.cumsum(-1) * (1 / 3) > x * (1 / 3)),
    "cast after arithmetic": ("(x / 3).half().float()", lambda x: (x * (1 / 3)).half().float()),
    "near-tied argmax": (
        "(x + 1e5).sqrt().argmax(-1)",
        lambda x: ((x + 1e5).double().sqrt() + 1).float().argmax(-1),
    ),
    "ties in a sort": ("tuple(x.sort(-1))", sort_ties_reversed),
    "overflow": ("x.exp() / (1 + x.exp())", torch.sigmoid),
    "nan_to_num": ("(1 / x.relu()).nan_to_num()", lambda x: (1 / x.relu()).clamp(max=torch.finfo().max)),
    "mixed widths": ("(x.double() * 3).float() @ x.T", lambda x: 3 * (x @ x.T)),
    "views written in place": (
        "torch.zeros_like(x).index_add_(0, torch.zeros(len(x), dtype=torch.long, device=x.device), x)[0]",
        lambda x: x.sum(0),
    ),
}
FAULTY = {
    "one-pass variance": (NORM, one_pass_norm),
    "wrong epsilon": (NORM, lambda x: two_pass_norm(x, 1e-6)),
    "fp64's default epsilon": ("F.rms_norm(x, x.shape[-1:])", lambda x: rms_norm(x, 2**-52)),
    "gelu by tanh": ("F.gelu(x)", lambda x: F.gelu(x, approximate="tanh")),
    "a cast left out": ("x.half().float() * 2", lambda x: x * 2),
    "the last of tied maxima": ("x.argmax(-1)", last_argmax),
    "an unstable sort": ("tuple(x.sort(dim=-1, stable=True))", sort_ties_reversed),
    "a maximum from zero": ("x.amax(-1)", lambda x: x.amax(-1).relu()),
    "biased variance": ("x.var()", lambda x: x.var(correction=0)),
    "NaN swallowed": ("x.log()", lambda x: x.log().nan_to_num()),
    "sum in fp16": ("x.sum()", lambda x: x.half().float().sum()),
    "truncation for floor": ("x.floor()", torch.trunc),
}


def problem_of(desk, expression, **options):
    return desk.problem(f"def reference(x): return {expression}", "M=96,N=2000", shape=["x=M,N"], **options)


@pytest.mark.parametrize("name", SOUND)
def test_sound_arithmetic_passes(desk, device, name):
    expression, rival = SOUND[name]
    assert first_fault(problem_of(desk, expression), rival, device) is None


@pytest.mark.parametrize("name", FAULTY)
def test_faulty_arithmetic_fails(desk, device, name):
    expression, rival = FAULTY[name]
    assert first_fault(problem_of(desk, expression), rival, device)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_halves_may_be_kept_in_fp32_but_not_summed_as_halves(desk, device, dtype):
    def chain(x):
        return (F.silu(x * 1.1) * x.flip(-1) - x.mean(-1, True)).softmax(-1)

    problem = problem_of(desk, "(F.silu(x * 1.1) * x.flip(-1) - x.mean(-1, True)).softmax(-1)", dtype=[dtype])
    assert first_fault(problem, lambda x: chain(x.float()).to(x.dtype), device) is None
    assert first_fault(problem, chain, device) is None
    total = problem_of(desk, "x.sum(0)", dtype=[dtype])
    assert first_fault(total, lambda x: sum(x.unbind(0)), device)


def test_indices_are_found_and_kept_in_range_without_tracing(desk, device):
    problem = desk.problem(
        "def reference(x, target): return F.cross_entropy(x, target, reduction='none')",
        "M=50,N=300",
        shape=["x=M,N", "target=M"],
        dtype=["target=int64"],
    )

    def rival(x, target):
        assert 0 <= target.min() <= target.max() < x.shape[1]
        return x.logsumexp(-1) - x.gather(1, target[:, None])[:, 0]

    assert first_fault(problem, rival, device) is None
    assert first_fault(problem, lambda x, target: rival(x, target.clamp(max=250)), device)


def test_draws_outside_the_references_domain_are_skipped(desk, device):
    problem = desk.problem("def reference(p, y): return F.binary_cross_entropy(p, y)", "N=500")
    assert first_fault(problem, lambda p, y: -(y * p.log() + (1 - y) * (1 - p).log()).mean(), device) is None


def test_an_update_of_a_list_is_judged_as_that_of_each_tensor():
    x, y = torch.randn(2, 1000)
    wanted, oracle = x.double().lerp(y.double(), 0.1), Oracle()
    with oracle:
        torch._foreach_lerp_([x], [y], 0.1)
    assert torch.equal(oracle.best(x), wanted)


def test_a_failed_assertion_never_reaches_a_gpu():
    require_defined("_assert_async", (torch.tensor(True), "never"), {})
    with pytest.raises(Undefined, match="too small"):
        require_defined("_assert_async", (torch.tensor(False), "too small"), {})


def test_a_reference_that_always_raises_is_bad_input_with_its_line(desk):
    problem = desk.problem(
        "def reference(x):\n    torch._assert_async((x > 1e9).all())\n    return x + 1", "N=9"
    )
    with pytest.raises(BadInput) as raised:
        Trials(problem, "cpu", 0).main(problem.dims)
    assert "_assert_async" in raised.value.line.text


BATCH_NORM = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(8)
    def forward(self, x):
        return self.norm(x)
batch = 300000
def get_inputs(): return [torch.rand(batch, 8)]
def get_init_inputs(): return []
"""


def test_weights_are_varied_and_variances_stay_positive(desk, device):
    trials = Trials(desk.problem(BATCH_NORM, "batch=64", mode="eval"), device, 0)
    tensors = trials.main({"batch": 64}).expectation.arguments.tensors
    assert tensors["norm_running_var"].min() > 0
    assert all(
        tensors[f"norm_{name}"].std() > 0 for name in ("weight", "bias", "running_mean", "running_var")
    )


@pytest.mark.parametrize(("mode", "is_sliced"), [("eval", True), ("train", False)])
def test_the_oracle_is_sliced_only_where_rows_are_independent(desk, mode, is_sliced):
    problem = desk.problem(BATCH_NORM, mode=mode)
    wanted = Trials(problem, "cpu", 0).main(problem.dims).expectation.wanted
    assert all((part.window is not None) == is_sliced for part in wanted)


def test_where_fp64_does_not_fit_the_oracle_is_fp32(desk, monkeypatch):
    problem = problem_of(desk, "x / x.norm()")
    trials = Trials(problem, "cpu", 0)

    def room_for_one_tensor(size, device):
        if size > 4 * 96 * 2000:
            raise MemoryError

    monkeypatch.setattr("kernwright.judge.oracle.require_room", room_for_one_tensor)
    expected = trials.main(problem.dims).expectation
    assert expected.width is torch.float32
    x = expected.arguments.tensors["x"]
    Comparison(trials.study.reference, expected).require_equal({"out": x * (x * x).sum().rsqrt()})


def test_running_statistics_are_judged_in_the_oracles_width(desk, device):
    source = """def reference(x, mean, variance):
        return F.batch_norm(x + 1e4, mean, variance, training=True, momentum=1.0)"""
    problem = desk.problem(source, "M=4,N=500", shape=["x=M,N", "mean=N", "variance=N"])
    trial = Trials(problem, device, seed=0).main(problem.dims)
    (variance,) = (wanted.values for wanted in trial.expectation.wanted if wanted.name == "variance")
    torch.testing.assert_close(
        variance, trial.expectation.arguments.tensors["x"].var(0), rtol=1e-5, atol=1e-7
    )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [(600, 9), (9, 7)]),
        (torch.bmm, [(5, 30, 9), (5, 9, 7)]),
        *((torch.addmm, [bias, (7, 9), (9, 600)]) for bias in [(), (600,), (7, 1), (7, 600)]),
        (torch.addmm, [(7,), (600, 9), (9, 7)]),
        (functools.partial(F.conv2d, stride=2, padding=1), [(3, 10, 9, 8), (5, 10, 3, 3), (5,)]),
        (functools.partial(F.conv1d, groups=2), [(3, 10, 50), (6, 5, 3)]),
        (functools.partial(F.conv_transpose2d, stride=2), [(3, 5, 6, 7), (5, 10, 3, 2), (10,)]),
        (F.conv_transpose1d, [(2, 5, 30), (5, 10, 3)]),
    ],
)
def test_a_contraction_in_pieces_is_the_whole_one_in_fp64(function, shapes, monkeypatch):
    monkeypatch.setattr("kernwright.judge.pieces.PIECE_ELEMENTS", 100)
    generator = torch.Generator().manual_seed(0)
    arguments = [torch.randn(shape, generator=generator) for shape in shapes]
    with Oracle() as oracle:
        result = function(*arguments)
    exact = function(*(tensor.double() for tensor in arguments))
    torch.testing.assert_close(oracle.best(result), exact, rtol=1e-13, atol=1e-13)


def reversed_norm(x):
    """Batch norm with its sums in another order, and its mean rounded."""
    centred = x - x.flip(0).sum(0) / len(x)
    return centred * (centred.square().flip(0).sum(0) / len(x) + 1e-5).rsqrt()


def test_each_mean_of_a_norm_errs_by_itself(desk, device):
    source = """def reference(x):
        return F.batch_norm(x, None, None, training=True).mean(0).diff()"""
    problem = desk.problem(source, "M=7,N=300", shape=["x=M,N"], require=["M > 1"])
    assert first_fault(problem, lambda x: reversed_norm(x).mean(0).diff(), device) is None


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_norms_own_rule_errs_as_its_decomposition_does(training, device):
    generator = torch.Generator().manual_seed(0)
    x, *vectors = (torch.randn(shape, generator=generator).to(device) for shape in [(6, 40, 9), *[40] * 4])

    def outputs(dtype=torch.float32):
        mean, variance, weight, bias = (each.to(dtype, copy=True) for each in vectors)
        normed = F.batch_norm((x + 3).to(dtype), mean, variance.abs_(), weight, bias, training)
        return [normed, *[mean, variance] * training]

    def errors(expects_nans):
        runs = []
        for sample in range(8):
            with Disturbed({}, sample, {}, "strict", expects_nans=expects_nans):
                runs.append(outputs())
        pairs = zip(zip(*runs, strict=True), outputs(torch.float64), strict=True)
        return torch.stack([(torch.stack(own) - exact).square().mean().sqrt() for own, exact in pairs])

    ratios = errors(expects_nans=False) / errors(expects_nans=True)
    assert ((ratios > 0.7) & (ratios < 1.05)).all(), ratios


AMPLIFIER = """
def reference(x, w):
    early = x = x @ w
    for _ in range(24):
        x = torch.sin(4 * x) @ w.sign() / 4
    return early, x.exp()
"""


def test_a_reference_that_amplifies_rounding_cannot_tell_but_still_finds_faults(desk, device):
    problem = desk.problem(AMPLIFIER, "M=300,N=16", shape=["x=M,N", "w=N,N"])
    trials = Trials(problem, device, seed=0)
    expectation = trials.main(problem.dims).expectation
    x, w = expectation.arguments.tensors.values()
    early, late = problem.reference({"x": x.flip(1), "w": w.flip(0, 1), **problem.dims})
    early, late = early.flip(1), late.flip(1)

    def undecided(early, late):
        comparison = Comparison(trials.study.reference, expectation)
        comparison.require_equal({"out0": early, "out1": late})
        return [name for name, evidence in comparison.evidence.items() if weakness(name, evidence)]

    assert undecided(early, late) == ["out1"]
    for faulty in [(early * 1.001, late), (early, late * 1000), (early, late.log().log())]:
        with pytest.raises(Fault):
            undecided(*faulty)


def test_a_mismatch_says_when_the_reruns_lacked_memory(desk, monkeypatch):
    problem = problem_of(desk, "x + 1")
    trials = Trials(problem, "cpu", seed=0)
    expectation = trials.main(problem.dims).expectation

    def no_room(size, device):
        raise MemoryError

    monkeypatch.setattr("kernwright.judge.noise.require_room", no_room)
    with pytest.raises(Fault, match="no memory left"):
        Comparison(trials.study.reference, expectation).require_equal({"out": torch.zeros(96, 2000)})


@pytest.mark.parametrize("name", ["index", "_unsafe_index", "index_put", "_unsafe_index_put"])
def test_an_index_that_would_end_a_gpus_context_never_reaches_it(name):
    x = torch.ones(2, 3)
    require_defined(name, (x, [None, torch.tensor([2, -3])], x[:, :2]), {})
    with pytest.raises(Undefined, match="outside"):
        require_defined(name, (x, [None, torch.tensor([2, 3])], x[:, :2]), {})


DEEP_NORMS = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        pairs = [(torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256)) for _ in range(16)]
        self.layers = torch.nn.Sequential(*sum(pairs, ()))
    def forward(self, x):
        # The second result is nothing but rounding, whatever the weights.
        return (y := self.layers(x)), (y - y.mean(0)).mean(0)
def get_inputs(): return [torch.randn(batch, 256)]
batch = 2
"""


@pytest.mark.parametrize(("precision", "wrong"), [("strict", 1.001), ("tf32", 1.05)])
def test_batch_norms_that_leave_no_digit_get_weights_with_which_a_trial_can_tell(desk, precision, wrong):
    trials = Trials(desk.problem(DEEP_NORMS, precision=precision), "cpu", 0)
    assert not trials.main({"batch": 64}).has_smaller_weights
    trial, reference = trials.main({"batch": 2}), trials.study.reference
    assert trial.has_smaller_weights
    outputs = reference.eager(trial.expectation.arguments)
    Comparison(reference, trial.expectation).require_equal(outputs)
    with pytest.raises(Fault):
        Comparison(reference, trial.expectation).require_equal(outputs | {"out0": outputs["out0"] * wrong})
