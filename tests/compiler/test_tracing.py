"""What tracing finds, states and refuses, and how the graph is grouped into kernels."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import IN_A_CAMPAIGN, ON_A_GPU, Traced, check_everywhere, target_for
from operator_cases import CASES, make_arguments

from kernwright import Unsupported
from kernwright.compiler.frontend import record, trace, trace_for_all_filters
from kernwright.compiler.frontend.operators import OPERATORS
from kernwright.compiler.ir.graph_text import show
from kernwright.compiler.lowering.plan import make_plan
from kernwright.compiler.passes.work import cost
from kernwright.problem.abi import Status
from kernwright.problem.expressions import to_python
from kernwright.problem.read import ProblemOptions, read_problem


def program_of(function, *specs):
    return make_plan(Traced(function, make_arguments(specs)).graph, target_for("cpu")).program


def branches(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("function", "cause", "line"),
    [
        (branches, "values decide the control flow", "x.sum() > 0"),
        (lambda x: x[x > 0], "shape of the result out depends on", "x[x > 0]"),
        (lambda x: x.unique(), "result of unique depends on", "x.unique"),
        (lambda x: torch.linalg.svd(x)[1], "operator linalg_svd is not covered", "svd"),
        (lambda x: torch.linalg.inv(x), "linalg_inv.* is not covered", "linalg.inv"),
        (lambda x: x + torch.poisson(x), "poisson is random", "poisson"),
        (lambda x: torch.multinomial(x + 1, 2), "is random", "multinomial"),
        (lambda x: x.view(torch.bool), "reads bits as bool", "x.view"),
    ],
)
def test_a_refusal_names_the_cause_and_the_line(function, cause, line):
    with pytest.raises(Unsupported, match=cause) as refusal:
        Traced(function, (torch.eye(3),)).kernel("cpu-baseline")
    assert line in refusal.value.line.text and refusal.value.remedy


def test_too_many_operators_are_refused(monkeypatch):
    monkeypatch.setattr(record, "MAX_CALLS", 20)
    with pytest.raises(Unsupported, match="more than 20 operators"):
        program_of(lambda x: sum(x * i for i in range(30)), "N")


@pytest.mark.needs("g++")
def test_a_branch_on_a_dim_becomes_a_constraint_that_the_kernel_checks():
    kernel = Traced(lambda x: x * 2 if x.shape[0] > 10 else x, (torch.ones(20),)).kernel("cpu-tuned")
    assert "x_size0 >= 11" in kernel.source.split("#include")[0]
    kernel.check(torch.ones(11))
    assert kernel.run(torch.ones(10))[0] == Status.BAD_DIMS


def grouped(q, k):
    a, b = (q.view(q.shape[0], k.shape[1], -1, q.shape[2]) * k[:, :, None]).chunk(2, -1)
    return a * b


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (grouped, [(3, 4, 8), (3, 2, 8)], {"q_size1 % k_size1 == 0", "q_size2 % 2 == 0"}),
        (grouped, [(1, 2, 8), (1, 2, 8)], {"q_size1 % k_size1 == 0", "q_size2 % 2 == 0"}),
        (lambda x, y: x[y.shape[0] : 2 * y.shape[0]] + y, [(9,), (3,)], {"x_size0 >= 2 * y_size0"}),
        (lambda x, y: x[: len(y)].view(len(y), 1) + 1, [(9,), (3,)], {"x_size0 >= y_size0"}),
        (lambda x: x + 1 if x.shape[0] == 1 else -x, [(9,)], {"x_size0 != 1"}),
    ],
)
def test_constraints_are_few_and_plain(function, shapes, expected):
    problem = Traced(function, tuple(map(torch.randn, shapes))).graph.problem
    stated = {to_python(each.condition) for each in problem.constraints}
    assert {text for text in stated if not re.fullmatch(r"\w+_size\d == \w+_size\d", text)} == expected


def test_an_example_of_one_fixes_a_dim_only_where_that_matters(tmp_path):
    path = tmp_path / "ones.py"
    path.write_text("def reference(x, y):\n    return (x.mT @ x).flatten(1), y.squeeze().sum(0)\n")
    options = ProblemOptions.parse("B=1,T=1,D=4,E=1", shape=["x=B,T,D", "y=E,D"])
    problem = trace(read_problem(path, options)).problem
    assert {to_python(each.condition) for each in problem.constraints} == {"E == 1", "D >= 2"}
    assert problem.outputs[1].shape == ()


@pytest.mark.needs("g++")
def test_scalars_are_run_time_values_unless_pytorch_needs_them():
    x = torch.randn(3, 40)
    kernel = Traced(lambda x, a, eps: F.layer_norm(x * (a * a + a), [40], eps=eps), (x, 2.0, 0.5)).kernel(
        "cpu-tuned"
    )
    kernel.check(x, -3.0, 0.5)
    assert kernel.run(x, 2.0, 0.25)[0] == Status.BAD_DIMS


@pytest.mark.needs("g++")
def test_a_users_names_do_not_collide_with_the_kernels():
    def reference(tile, VEC, lanes, j, sum_out, status):
        return (tile * VEC + lanes).softmax(1) * j + sum_out[status]

    check_everywhere(reference, *make_arguments(["M N", "N", "M N", 0.5, "K N", "M<K"]))


@pytest.mark.needs("g++")
def test_writes_through_views_and_inside_pytorchs_own_functions():
    def reference(a, b, out, x, mean, variance):
        torch.matmul(a, b, out=out.view(len(a), -1))
        return F.instance_norm(F.pad(x, (1, 2), "circular"), mean, variance)

    arguments = make_arguments(["4 K", "K 5", "20", "B C W", "C", "C"])
    check_everywhere(reference, *arguments, forms=["cpu-baseline", "cpu-tuned"])


@pytest.mark.needs("g++")
@pytest.mark.parametrize("shape", ["", "N"])
def test_arguments_that_are_updated_from_each_other(shape):
    def rotate(x, y):
        total, difference = x + y, x - y
        x.copy_(total)
        y.copy_(difference)

    check_everywhere(rotate, *make_arguments([shape, shape]))


@pytest.mark.parametrize("name", ["softmax", "rms norm", "layer norm", "group norm", "rotary", "depthwise"])
def test_one_kernel_and_no_workspace(name):
    program = program_of(*CASES[name])
    assert (len(program.steps), program.slots) == (1, ())


def test_softmax_is_fused_by_its_meaning_and_not_by_its_name():
    def spelt_out(x):
        weights = (x - x.amax(1, keepdim=True)).exp()
        return weights / weights.sum(1, keepdim=True)

    plan = make_plan(Traced(spelt_out, (torch.empty(4, 1 << 20),)).graph, target_for("cpu"))
    assert [settings.online for _, settings in plan.default_schedule().steps] == [1]


def test_a_chain_of_kernels_reuses_its_buffers():
    def chain(x):
        for _ in range(8):
            x = x.cumsum(0).cumsum(1)
        return x

    program = program_of(chain, "M N")
    assert (len(program.steps), len(program.slots)) == (16, 2)


@pytest.mark.needs("g++")
def test_repeated_layers_share_their_source():
    parts = [(torch.nn.Linear(32, 32), torch.nn.Softmax(0)) for _ in range(3)]
    layers = torch.nn.Sequential(*(layer for pair in parts for layer in pair))
    arguments = make_arguments(["N 32"])
    # On a GPU the last layer differs: it tests the alignment of the caller's output.
    for form, copies in (("cpu-tuned", 1), ("hip-tuned", 2)):
        kernel = Traced(layers, arguments).kernel(form)
        kernel.check(*arguments)
        assert len(re.findall(r"static \w+ run_max_exp_sum", kernel.source)) == copies


def test_the_printed_graph_and_its_cost():
    graph = Traced(lambda x, i: x[i].sum(1), (torch.ones(100, 8), torch.tensor([1, 2, 3]))).graph
    assert re.search(
        r"float32\[i_size0, 1\] = Reduce\(%\d+, kind=sum, axes=\(1,\)\)  # line \d+", show(graph)
    )
    counted = cost(graph, graph.problem.dims)
    assert (counted.read_bytes, counted.written_bytes) == (3 * 8 * 4 + 3 * 8, 3 * 4)


def test_the_manual_lists_the_covered_operators():
    """On a failure, paste the expected text into docs/operators.md."""
    families = {}
    for name, lowering in sorted(OPERATORS.items()):
        families.setdefault(lowering.__module__.rpartition(".")[2], []).append(f"`{name}`")
    table = "\n".join(f"| {family} | {', '.join(names)} |" for family, names in sorted(families.items()))
    assert table in (Path(__file__).parents[2] / "docs/operators.md").read_text(), table


def test_a_slice_that_happens_to_have_one_row_broadcasts():
    x = torch.randn(2, 12)
    kernel = Traced(lambda x: torch.where(x[0::2] < x, torch.hypot(x[0::2], x), x), (x,)).kernel("cpu-tuned")
    kernel.check(x)


def test_lerp_takes_operands_of_different_strides():
    check_everywhere(lambda x: torch.lerp(x.T, x, 0.3), torch.randn(5, 5), forms=["cpu-tuned"])


@pytest.mark.needs("g++")
@pytest.mark.parametrize("form", ["cpu-tuned", pytest.param("hip-tuned", marks=IN_A_CAMPAIGN), ON_A_GPU])
def test_a_filter_may_have_another_size_than_the_unrolled_one(form):
    def convolutions(x, causal, dense):
        y = F.conv1d(x, causal[:, None], padding=causal.shape[1] - 1, groups=x.shape[1])[..., : x.shape[2]]
        z = F.conv1d(y, dense, stride=2, dilation=2)
        return z, F.conv_transpose1d(z, dense, stride=3, padding=1, output_padding=1)

    def arguments(first, second):
        return torch.randn(2, 6, 40), torch.randn(6, first), torch.randn(5, 6, second)

    kernel = Traced(convolutions, arguments(4, 3), trace=trace_for_all_filters).kernel(form)
    for sizes in ((4, 3), (2, 3), (9, 7)):
        kernel.check(*arguments(*sizes), units=64)
    assert not kernel.traced.admits(*arguments(4, 30))


def test_an_integer_argument_may_be_built_negative_where_it_is_only_a_value(tmp_path):
    def traced(body):
        (path := tmp_path / "shift.py").write_text(f"def shifted(x, offset: int):\n    return {body}\n")
        return trace(read_problem(path, ProblemOptions.parse(dims=["N=8,offset=-3"], shape=["x=N"])))

    problem = traced("x + offset // 2").problem
    assert problem.dims["offset"] == -3 and problem.least("offset") is None
    with pytest.raises(Unsupported, match="offset is negative"):
        traced("x[offset:]")
