"""The trials' inputs: they find faults, and they can occur."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from commands import kernwright
from judge.judging import MATMUL, RELU, RELU_LOOP, relu

from kernwright import compile as compile_kernel
from kernwright.judge.compare import Comparison
from kernwright.judge.dims import DimChooser
from kernwright.judge.inputs import SPECIAL, Draw
from kernwright.judge.operators import Undefined, require_defined
from kernwright.judge.records import Fault
from kernwright.judge.trials import Trials
from kernwright.problem.expressions import to_python
from kernwright.problem.read import problem_from_callable

SMALL = 2**11


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def all_trials(trials):
    dims = trials.problem.dims
    yield from filter(None, map(trials.optional, trials.small_draws(SMALL)))
    yield from trials.further([dims], SMALL)
    yield from (trials.main(dims, number) for number in range(2))


def caught_by(problem, rival, device="cpu"):
    """The first trial on finite inputs that a PyTorch program fails in a kernel's place."""
    trials = Trials(problem, device, seed=0)
    for trial in (trial for trial in all_trials(trials) if trial.draw.values not in SPECIAL):
        result = rival(*(tensor.clone() for tensor in trial.expectation.arguments.tensors.values()))
        try:
            Comparison(trials.study.reference, trial.expectation).require_equal({"out": result})
        except Fault:
            return trial.draw
    return None


@pytest.mark.parametrize(
    ("reference", "wrong", "values"),
    [
        ("x.clamp(-1000, 1000)", lambda x: x.clamp(max=1000), "edges"),
        ("torch.where(x >= 0.3, x, 0)", lambda x: torch.where(x > 0.3, x, 0), "edges"),
        ("F.hardshrink(x, 0.3)", lambda x: F.hardshrink(x, 0.2999999), "edges"),
        ("(x * 1e-3).clamp(-1000, 1000)", lambda x: (x * 1e-3).clamp(max=1000), "scaled"),
        (
            "x / x.abs().amax(-1, True).clamp(min=1e-9)",
            lambda x: x / (x.abs().amax(-1, True) + 1e-30),
            "scaled",
        ),
        (
            "x * (x.square().mean(-1, True) + 1e-16).rsqrt()",
            lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-30),
            "scaled",
        ),
    ],
)
def test_values_fall_on_both_sides_of_each_constant(desk, device, reference, wrong, values):
    problem = desk.problem(f"def reference(x): return {reference}", "M=8,N=64")
    assert caught_by(problem, wrong, device).values == values
    assert caught_by(problem, lambda x: problem.reference({"x": x})[0], device) is None


def test_operands_are_equal_in_one_trial(desk):
    problem = desk.problem("def reference(a, b): return (a * a - b * b).abs().sqrt()", "N=256")

    def fused(a, b):
        return (a.double() * a - b * b).float().abs().sqrt()

    trials = Trials(problem, "cpu", 0)
    (equal,) = (trials.optional(draw) for draw in trials.small_draws(SMALL) if draw.values == "equal")
    a, b = equal.expectation.arguments.tensors.values()
    assert torch.equal(a, b)
    assert fused(a, b).max() > 0 == equal.expectation.wanted[0].values.max()


@pytest.mark.parametrize("word", ["any", "all"])
def test_one_element_decides_any_and_all_in_some_trial(desk, word):
    problem = desk.problem(f"def reference(x): return x.{word}()", "N=300", fixed_dims=True)
    assert caught_by(problem, lambda x: getattr(x[:-1], word)()).values == "uniform"


def test_the_callers_own_tensors_are_a_trial():
    example = torch.randn(30, 70)
    example[3, 5] = 12345.0
    problem = problem_from_callable(lambda x: x * 2, [example]).problem
    assert caught_by(problem, lambda x: torch.where(x == 12345, x, x * 2)).values == "examples"


def test_a_tail_that_is_dropped_only_at_large_sizes_fails(desk):
    kernel = relu(f"if (N >= 1 << 20) N = N / 8 * 8; {RELU_LOOP}")
    failure = desk.check(kernel, RELU, "N=1048576").failure
    assert failure.code == "unwritten"
    assert failure.dims["N"] > 2**20


@pytest.mark.parametrize("dims", ["M=4096,N=4096", "M=2,N=1048576", "M=8,N=128"])
def test_dims_beside_the_tuned_ones_are_odd_where_they_may_be_and_hardly_larger(desk, dims):
    problem = desk.problem(RELU, dims, require=["N % 64 == 0"])
    chooser = DimChooser(problem)
    beside = chooser.beside(problem.dims, ["M", "N"])
    assert problem.admits(beside)
    assert beside["N"] != problem.dims["N"] or beside["M"] % 2
    assert 0.4 < chooser.elements(beside) / chooser.elements(problem.dims) <= 1.1


def test_a_small_problem_is_tried_past_its_first_chunk_where_being_slow_is_no_fault(desk):
    with desk.judge(RELU, "N=100", time_limit=1) as judge:
        short = judge.check(desk.write(relu(f"N = N < 20000 ? N : 20000; {RELU_LOOP}")))
        slow = judge.check(desk.write(relu(f"if (N > 20000) sleep(9); {RELU_LOOP}", "#include <unistd.h>")))
    assert short.failure.code == "unwritten"
    assert slow.passed
    assert "did not finish" in slow.warnings[0]


def test_each_dim_grows_alone(desk):
    draws = Trials(desk.problem(RELU, "M=4,N=100"), "cpu", 0).grown_draws((("M", 4), ("N", 100)), 2**17)
    assert all(2**15 < draw.dims["M"] * draw.dims["N"] <= 2**17 for draw in draws)
    assert all(max(draw.dims[name] for draw in draws) > 2**14 for name in "MN")


@pytest.mark.parametrize("elements", [2**15, 2**17])
def test_long_rows_are_also_tried_in_whole_vectors(desk, elements):
    draws = Trials(desk.problem(RELU, "M=4,N=100"), "cpu", 0).grown_draws((("M", 4), ("N", 100)), elements)
    aligned = [draw.dims for draw in draws if draw.dims["N"] % 16 == 0 and draw.placement == "aligned"]
    assert max(dims["N"] for dims in aligned) > elements // 8
    assert max(dims["M"] for dims in aligned) >= 16


def test_a_variance_of_long_rows_that_divides_by_one_less_fails(desk):
    problem = desk.problem("def reference(x): return x.var(-1, correction=0)", "M=2,N=100000")
    assert caught_by(problem, lambda x: x.var(-1).nan_to_num(0))


def test_a_failure_names_no_signs_that_the_domain_rules_out(desk):
    failure = desk.check(
        relu("for (int i = 0; i < N; ++i) out[i] = -1;"), RELU, "N=64", domain="x > 0"
    ).failure
    assert failure.inputs.startswith("random inputs within the domain")


@pytest.mark.parametrize("extreme", ["amax", "amin"])
def test_an_extreme_that_leaves_out_the_last_of_many_elements_fails(desk, device, extreme):
    problem = desk.problem(f"def reference(x): return x.{extreme}(-1)", "M=4,N=100000")

    def short(x):
        return getattr(x[:, :-1] if x.shape[1] > 90000 else x, extreme)(-1)

    assert caught_by(problem, short, device).values == "peaks"


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_one_term_dropped_from_a_long_sum_shows(desk, device, dtype):
    problem = desk.problem("def reference(x): return (x * x).mean().reshape(1)", "N=262144", dtype=[dtype])

    def mean_square(x, lost=None):
        squares = x.double().square()
        if lost is not None and len(x) == 2**18:
            squares[lost] = 0
        return squares.mean().reshape(1).to(x.dtype)

    assert caught_by(problem, lambda x: mean_square(x, 2**17), device).values == "sparse"
    assert caught_by(problem, mean_square, device) is None


def test_exact_trials_sum_alike_in_any_order(desk):
    trials = Trials(desk.problem(MATMUL, "M=4,N=4,K=20000"), "cpu", 0)
    exact = [trial for trial in trials.further([trials.problem.dims], SMALL) if trial.draw.values == "exact"]
    A, B = exact[0].expectation.arguments.tensors.values()
    assert (A != 0).all()
    assert torch.equal((A @ B).double(), A.double() @ B.double())
    assert torch.equal(A.flip(1) @ B.flip(0), A @ B)


POSITIONS = "t = torch.arange(x.shape[-1], device=x.device)"
OFFSETS = "0 <= a <= T and sorted(a) and a[0] == 0 and a[-1] == T"
USES = {
    "length": ("x=B,T a=B", "(x * (t < a[:, None])).sum(1)", ["0 <= a <= T"]),
    "last position": ("x=B,T a=B", "(x * (a[:, None] >= t)).sum(1)", ["0 <= a < T"]),
    "subtracted": ("x=B,T a=B", "(x * (a[:, None] - t > 0)).sum(1)", ["0 <= a <= T"]),
    "under a softmax": (
        "x=B,T a=B",
        "x.masked_fill(t >= a[:, None], -torch.inf).softmax(1)",
        ["1 <= a <= T"],
    ),
    "window": ("x=B,T a=B", "x * ((t >= a[:, None] - 40) & (t <= a[:, None] + 40))", ["0 <= a < T"]),
    "last token": ("x=B,T a=B", "x.gather(1, a[:, None] - 1)", ["1 <= a <= T"]),
    "slice": (
        "x=B,T a=B",
        "torch.stack([x[i, :n].sum() for i, n in enumerate(a.tolist())])",
        ["0 <= a <= T"],
    ),
    "start and length": (
        "x=B,T a=B b=B",
        "x * ((t >= a[:, None]) & (t < (a + b)[:, None]))",
        ["0 <= a <= T", "0 <= b <= T and a + b <= T"],
    ),
    "row and column": ("x=B,T a=B b=B", "x.flatten()[a * x.shape[1] + b]", ["0 <= a < B", "0 <= b < T"]),
    "pages": (
        "x=B,T a=P b=1",
        "x[a].flatten() * (torch.arange(len(a) * len(t), device=x.device) < b)",
        ["0 <= a < B", "0 <= b <= P * T"],
    ),
    "searched offsets": ("x=T a=B+1", "x * torch.searchsorted(a, t, right=True)", [OFFSETS]),
    "sliced offsets": (
        "x=T a=B",
        "torch.stack([x[a[i] : a[i + 1]].sum() for i in range(len(a) - 1)])",
        [OFFSETS],
    ),
    "row pointers": (
        "x=T a=B",
        "x * torch.arange(len(a) - 1, device=x.device).repeat_interleave(a.diff())",
        [OFFSETS],
    ),
    "no empty part": (
        "x=T a=B+1",
        "torch.stack([x[a[i] : a[i + 1]].max() for i in range(len(a) - 1)])",
        [OFFSETS.replace("sorted(a)", "sorted(a) and distinct(a)")],
    ),
    "counts": ("x=T a=B", "x * (t[:, None] >= a.cumsum(0)).sum(1)", ["a >= 0 and sum(a) == T"]),
    "split": (
        "x=T a=B",
        "torch.stack([part.sum() for part in x.split(a.tolist())])",
        ["a >= 0 and sum(a) == T"],
    ),
    "plain integers": ("x=B,T a=B", "x * (a > 3)[:, None] + a[:, None]", []),
}


def integer_problem(desk, shapes, result, **options):
    shapes = shapes.split()
    names = [shape[0] for shape in shapes]
    dims = {name: size for name, size in {"B": 6, "T": 300, "P": 4}.items() if name in "".join(shapes)}
    text = f"def reference({', '.join(names)}):\n    {POSITIONS}\n    return {result}"
    dtypes = [f"{name}=int64" for name in names[1:]]
    return desk.problem(text, str(dims).replace("'", '"'), shape=shapes, dtype=dtypes, **options)


@pytest.mark.parametrize("use", USES)
def test_domains_are_inferred_from_use_and_the_reference_takes_what_is_drawn(desk, device, use):
    shapes, result, inferred = USES[use]
    trials = Trials(integer_problem(desk, shapes, result), device, 0)
    assert trials.domains() == inferred
    for number in range(3):
        trial = trials.optional(Draw.at(trials.problem.dims, "normal", number=number))
        assert trial.expectation.wanted[0].values.isfinite().all()
        assert trial.expectation.arguments.tensors["a"].unique().numel() > 1


def test_quantiles_lie_between_0_and_1(desk):
    source = "def reference(x, q):\n    return x.quantile(q=q, dim=1)"
    trials = Trials(desk.problem(source, "M=4,N=9,Q=3", shape=["x=M,N", "q=Q"]), "cpu", 0)
    assert trials.domains() == ["0 <= q <= 1"]


def test_a_length_that_eager_would_clamp_makes_no_trial(desk):
    source = """def reference(keys, values, table, n):
        pages = table[: (int(n) + keys.shape[1] - 1) // keys.shape[1]]
        return (keys[pages].flatten()[: int(n)] * values[pages].flatten()[: int(n)]).sum()"""
    shapes, dtypes = ["keys=P,S", "values=P,R", "table=M", "n=1"], ["table=int64", "n=int64"]
    trials = Trials(desk.problem(source, "P=7,S=5,R=5,M=3", shape=shapes, dtype=dtypes), "cpu", 0)
    # With one value a page, eager cuts the slice short and broadcasts it. A kernel refuses that length.
    found = (
        trials.optional(Draw.at({"P": 3, "S": 2, "R": 1, "M": 1}, "normal", number=n)) for n in range(12)
    )
    assert {trial and int(trial.expectation.arguments.tensors["n"]) for trial in found} - {1} == {None, 0}


def test_a_histograms_edges_are_sorted_and_a_sorter_must_sort(desk):
    source = "def reference(x, edges): return x.histogram(edges)[0]"
    assert Trials(desk.problem(source, "N=50,E=6", shape=["x=N", "edges=E"]), "cpu", 0).domains() == [
        "sorted(edges)"
    ]
    edges = torch.tensor([2.0, 1.0, 3.0])
    require_defined("searchsorted", (edges, edges), {"sorter": edges.argsort()})
    with pytest.raises(Undefined, match="does not sort"):
        require_defined("searchsorted", (edges, edges), {"sorter": torch.arange(3)})


def test_lengths_cover_their_range_and_stay_within_it(desk):
    def kernel(count):
        return f"""
        extern "C" void solve(const float* x, const long* a, float* out, int B, int T) {{
            for (long i = 0; i < B; ++i) {{
                double sum = 0;
                for (long j = 0; j < ({count}); ++j) sum += x[i * T + j];
                out[i] = sum;
            }}
        }}"""

    reference = f"def reference(x, a):\n    {POSITIONS}\n    return torch.where(t < a[:, None], x, 0).sum(1)"
    with desk.judge(reference, "B=4,T=512", shape=["x=B,T", "a=B"], dtype=["a=int64"]) as judge:
        right = judge.check(desk.write(kernel("a[i]")))
        wrong = judge.check(desk.write(kernel("a[i] > 256 ? T : a[i]")))
    assert right.passed
    assert right.inferred_domains == ("0 <= a <= T",)
    assert wrong.failure.code == "mismatch"


def test_padding_that_the_reference_tests_for_is_drawn_unless_the_user_rules_it_out(desk):
    def drawn(**options):
        result = "torch.where(a >= 0, x[a.clamp(min=0)], 0) + x[a]"
        trials = Trials(integer_problem(desk, "x=T a=B", result, **options), "cpu", 0)
        return min(int(trial.expectation.arguments.tensors["a"].min()) for trial in all_trials(trials))

    assert drawn() == -1
    assert drawn(domain="0 <= a < T") == 0


@pytest.mark.parametrize(("argument", "least"), [("", 0), (", ignore_index=-100", -100)])
def test_an_ignored_label_is_drawn_where_the_reference_names_it(desk, argument, least):
    trials = Trials(integer_problem(desk, "x=B,T a=B", f"F.cross_entropy(x, a{argument})"), "cpu", 0)
    assert min(int(trial.expectation.arguments.tensors["a"].min()) for trial in all_trials(trials)) == least


def test_an_exponent_is_not_drawn_so_large_that_the_results_are_lost(desk):
    text = "def reference(x, rate): return (F.softplus(x) * -rate.exp()).exp() * x"
    trials = Trials(desk.problem(text, "M=8,N=64"), "cpu", 0)
    large = [trial for trial in all_trials(trials) if trial.draw.values == "large"]
    assert len(large) > 2
    for trial in large:
        x, rate = trial.expectation.arguments.tensors.values()
        assert rate.abs().max() < 20 < x.abs().max()


def test_every_trial_keeps_to_a_stated_domain(desk, device):
    domain = ["0 < x <= 0.25", "y >= 3, sorted(y)", "finite(z)", "1 <= k < N", "0.4 < alpha < 0.8"]
    text = "def reference(x, y, z, k, alpha=0.5): return (x.clamp(max=7) * y + z * k).sum(-1) * alpha"
    trials = Trials(desk.problem(text, "M=8,N=200", domain=domain, dtype=["k=int32"]), device, 0)
    ends = set()
    for trial in all_trials(trials):
        x, y, z, k = trial.expectation.arguments.tensors.values()
        assert trial.draw.values not in SPECIAL
        assert 0 < x.min() <= x.max() <= 0.25
        assert y.min() >= 3
        assert (y.diff() >= 0).all()
        assert z.isfinite().all()
        assert 1 <= k.min() <= k.max() < trial.draw.dims["N"]
        assert 0.4 < trial.expectation.arguments.scalars["alpha"] < 0.8
        ends |= {x.max().item(), y.min().item()}
    assert {0.25, 3} <= ends


def test_a_domain_has_one_spelling_and_is_recorded_with_the_case(desk, tmp_path):
    reference = desk.reference("def reference(x): return x.log()")
    flags = ["--dims", "N=64", "--domain", "0 < x <= x.shape[0]", "--budget", 0, "--target", "cpu"]
    built = kernwright("build", reference, *flags, "--out-dir", tmp_path / "case", "--json")
    assert built.json["correctness"]["domains"] == ["0 < x <= N"]
    assert "//   0 < x <= N\n" in (tmp_path / "case" / "best.cpp").read_text()
    kernel = desk.write(relu("for (int i = 0; i < N; ++i) out[i] = __builtin_logf(__builtin_fabsf(x[i]));"))
    benched = kernwright("bench", kernel, "--ref", tmp_path / "case" / "ref.py", "--repeat", 1)
    assert benched.status == 0
    assert "Inputs: 0 < x <= N" in benched.stdout
    compiled = compile_kernel(lambda x: x.log(), [torch.rand(64)], budget=0, domain="0 < x <= x.shape[0]")
    assert "//   0 < x <= x_size0\n" in compiled.sources[0]


@pytest.mark.parametrize(
    ("takes", "constraints"),
    [
        ("N % 64 == 0", ["N % 64 == 0"]),
        ("M * N % 32 == 0", ["(M * N) % 32 == 0"]),
        ("M % 16 == 0 and N % 8 == 0", ["M % 16 == 0", "N % 8 == 0"]),
        ("N >= 40", ["N >= 40"]),
        ("N <= 540", ["N <= 540"]),
        ("N & (N - 1) == 0", ["1073741824 % N == 0"]),
        ("True", []),
    ],
)
def test_dims_that_the_reference_refuses_are_not_claimed(desk, takes, constraints):
    problem = desk.problem("def reference(x): return x * 2", "M=256,N=512")

    def reference(arguments):
        assert eval(takes, dict(arguments))
        return problem.reference(arguments)

    trials = Trials(dataclasses.replace(problem, reference=reference), "cpu", 0)
    trials.narrow(SMALL)
    assert sorted(to_python(c.condition) for c in trials.problem.constraints) == constraints
    assert all(map(trials.optional, trials.small_draws(SMALL)))


def test_a_translation_claims_only_the_dims_that_its_launcher_takes(desk, tmp_path):
    pytest.importorskip("triton")
    launcher = desk.reference("""
        import triton, triton.language as tl
        @triton.jit
        def negate(x, out, BLOCK: tl.constexpr):
            places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + places, -tl.load(x + places))
        def reference(x):
            out = torch.empty_like(x)
            negate[(triton.cdiv(x.numel(), 256),)](x, out, BLOCK=256)
            return out""")
    built = kernwright(
        "build", launcher, "--dims", "N=1024", "--target", "cpu", "--out-dir", tmp_path / "c", "--json"
    )
    assert built.json["constraints"] == built.json["correctness"]["constraints"] == ["N % 256 == 0"]
    assert "(the reference refuses other dims)" in (tmp_path / "c" / "best.cpp").read_text()


def _masked_softmax(x, mask):
    return x.masked_fill(mask == 0, -1e9).softmax(-1)


def _skips_masked_tiles(x, mask):
    """It leaves such a tile as it found it."""
    is_empty = ~F.max_pool1d((mask != 0).float(), 64, ceil_mode=True).bool().repeat_interleave(64, -1)
    is_whole = torch.arange(x.shape[-1], device=x.device) < x.shape[-1] // 64 * 64
    return torch.where(is_empty[:, : x.shape[-1]] & is_whole, x, _masked_softmax(x, mask))


@pytest.mark.parametrize(("dtype", "domain"), [("bool", ()), ("int64", ()), ("uint8", ["0 <= mask <= 1"])])
def test_masks_have_whole_tiles_that_are_not_set(desk, device, dtype, domain):
    text = "def reference(x, mask):\n    return x.masked_fill(mask == 0, -1e9).softmax(-1)\n"
    problem = desk.problem(text, "M=16,N=256", dtype=[f"mask={dtype}"], domain=domain)
    assert caught_by(problem, _skips_masked_tiles, device).values == "runs"
    assert caught_by(problem, _masked_softmax, device) is None
