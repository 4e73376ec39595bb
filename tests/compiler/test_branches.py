"""Branches on a tensor's values in a loop: each path is masked, or the reference is refused."""

import pytest
import torch
from compiling import ON_A_GPU, Traced

import kernwright
from kernwright.errors import Unsupported
from kernwright.problem.abi import Status

pytestmark = pytest.mark.needs("g++")

EXAMPLE = torch.randn(5, 6), torch.arange(1, 6)


def skips_padding(x, n):
    out = x.new_zeros(len(n))
    for b in range(len(n)):
        count = int((torch.arange(x.shape[1]) < n[b]).sum())
        if count == 0:
            continue
        out[b] = x[b, :count].mean() / n[b]
    return out


def joins_what_is_not_empty(x, n):
    flat, parts = x.flatten(), []
    offsets = torch.cat([n[:1] * 0, n.cumsum(0), n[:1] * 0 + len(flat)])
    for b in range(len(n) + 1):
        start, end = int(offsets[b]), int(offsets[b + 1])
        if end > start:
            parts.append(flat[start:end].softmax(0))
    return torch.cat(parts)


def mean_or_zero(r, k):
    if k == 0:
        return r[0] * 0
    return r[:k].mean()


def three_ways(x, n):
    out = x.new_empty(len(n))
    for b in range(len(n)):
        if n[b] > 2:
            out[b] = x[b, : n[b]].mean()
        elif int(n[b]) == 0:
            out[b] = -1
        else:
            out[b] = x[b].max()
        out[b] += 1
    return out


def conditional_expression(x, n):
    out = x.new_empty(len(n))
    for b, k in enumerate(n.tolist()):
        out[b] = x[b, :k].sum() / k if k else x[b, 0] * 0
    return out


def chooses_a_number(x, n):
    for b in range(len(n)):
        weight = 2.0 if n[b] == 0 else 0.5
        x[b] *= weight


def two_tests_in_a_line(x, n):
    for b in range(len(n)):
        k = int(n[b])
        if k > 0:
            x[b, 0] = 1 if k > 3 else 2


def a_state_for_each_branch(x, n):
    h = x[0] * 0
    g = x[0] * 0
    for b in range(len(n)):
        if int(n[b]) > 0:
            h = h * 0.5 + x[b]
        else:
            g = g * 0.25 + x[b]
    return h, g


def skips_empty_parts(x, n):
    out = x.new_zeros(len(n))
    s = 0
    f = x.flatten()
    for b in range(len(n)):
        k = int(n[b])
        if k == 0:
            continue
        out[b] = f[s : s + k].mean()
        s += k
    return out


def adds_before_it_skips(x, n):
    out = x.new_zeros(len(n))
    s = 0
    f = x.flatten()
    for b in range(len(n)):
        k = int(n[b])
        t = s
        s += k
        if k == 3:
            continue
        out[b] = f[t : t + k].sum()
    return out


def fixed_length(x, n):
    out = x.new_zeros(3)
    for b in range(3):
        k = int(n[b])
        if k == 0:
            continue
        out[b] = x[b, :k].mean()
    return out


def raises(x, n):
    if int(n[0]) < 0:
        raise ValueError("no")
    return x[0, : n[0]].sum()


def branches_in_a_function(x, n):
    out = x.new_zeros(len(n))
    for b in range(len(n)):
        out[b] = mean_or_zero(x[b], int(n[b]))
    return out


def branches_for_each_element(x, n):
    out = torch.zeros_like(x)
    for b in range(len(n)):
        for t in range(x.shape[1]):
            if x[b, t] > 0:
                out[b, t] = x[b, t] * n[b]
            else:
                out[b, t] = -1
    return out


def skips_then_branches(x, n):
    out = x.new_zeros(len(n))
    for b in range(len(n)):
        if int(n[b]) == 1:
            continue
        if int(n[b]) > 2:
            out[b] = x[b, 0]
        else:
            out[b] = 7
    return out


def changes_what_it_tests(x, n):
    for b in range(len(n)):
        if int(n[b]) > 0:
            n[b] = 0
        else:
            n[b] = 5


def grows_until_full(x, n):
    for b in range(len(n)):
        if n[b] >= 6:
            continue
        x[b, n[b]] = 1
        n[b] += 1


def changes_zipped_rows(x, n):
    for row, k in zip(x, n, strict=True):
        if row[0] < k:
            row.mul_(2)
        else:
            row.sub_(9)


def runs_backwards(x, n):
    for b in reversed(range(len(n))):
        x[b] = -x[b] if n[b] else x[b] + 1


def compares_pairs(x, n):
    for b in range(len(n)):
        pair, zeros = (int(n[b]) % 2, int(n[b]) // 2), (0, 0)
        if pair == zeros:
            continue
        x[b] = 1


def asks_for_membership(x, n):
    for b in range(len(n)):
        if int(n[b]) in (2, 3):
            x[b] = 1


COVERED = [
    compares_pairs,
    asks_for_membership,
    changes_what_it_tests,
    grows_until_full,
    changes_zipped_rows,
    runs_backwards,
    skips_padding,
    joins_what_is_not_empty,
    three_ways,
    conditional_expression,
    chooses_a_number,
    two_tests_in_a_line,
    a_state_for_each_branch,
    skips_empty_parts,
    adds_before_it_skips,
    fixed_length,
    raises,
    branches_in_a_function,
    branches_for_each_element,
    skips_then_branches,
]


@pytest.mark.parametrize("form", ["cpu-tuned", ON_A_GPU])
@pytest.mark.parametrize("function", COVERED)
def test_every_path_gives_eagers_values(function, form):
    kernel = Traced(function, EXAMPLE).kernel(form)
    for lengths in ([0, 3, 0, 0, 6, 1, 2, 0], [4, 0, 2], [0, 0, 0]):
        kernel.check(torch.randn(len(lengths), 6), torch.tensor(lengths))


def appends(k, slots, lens, cache):
    for b in range(len(lens)):
        if (slot := int(slots[b, 0])) >= 0:
            cache[slot] = k[b, 0]


def appends_pages(k, slots, lens, cache):
    for b in range(len(lens)):
        for t in range(int(lens[b])):
            cache[slots[b, t].abs() // 2, t % 2] = k[b, t, 0]


def overwrites_windows(k, slots, lens, cache):
    for b in range(len(lens)):
        start = int(lens[b])
        cache[start : start + 2] = k[b, :2]


@pytest.mark.parametrize("form", ["hip-tuned", ON_A_GPU])
@pytest.mark.parametrize("function", [appends, appends_pages, overwrites_windows])
def test_the_last_iteration_to_write_a_place_wins(function, form):
    def arguments(batch):
        slots, lens = torch.randint(-1, 9, (batch, 5)), torch.randint(6, (batch,))
        return torch.randn(batch, 5, 2, 67), slots, lens, torch.randn(9, 2, 67)

    kernel = Traced(function, arguments(3), "cuda").kernel(form)
    for batch in (1, 4, 300):
        kernel.check(*arguments(batch))


def skips_a_part(x, n):
    out = x.new_zeros(len(n))
    s = 0
    f = x.flatten()
    for b in range(len(n)):
        k = int(n[b])
        if k == 3:
            continue
        out[b] = f[s : s + k].sum()
        s += k
    return out


def test_a_skipped_part_that_offsets_would_count_is_an_error():
    kernel = Traced(skips_a_part, EXAMPLE).kernel("cpu-baseline")
    kernel.check(EXAMPLE[0], torch.tensor([1, 2, 0, 4, 5]))
    assert kernel.run(*EXAMPLE)[0] == Status.BAD_INDEX


def reads_the_other_branchs_variable(x, n):
    out = x.new_zeros(len(n))
    last = x.new_zeros(())
    for b in range(len(n)):
        if int(n[b]) == 0:
            out[b] = last
        else:
            last = x[b].sum()
            out[b] = last
    return out


def sets_a_flag(x, n):
    out = x.new_zeros(len(n))
    seen = False
    for b in range(len(n)):
        if int(n[b]) > 0:
            out[b] = 2.0 if seen else 1.0
        else:
            seen = True
    return out


def reads_the_row_before(x, n):
    out = x.new_zeros(len(n) + 1)
    for b in range(len(n)):
        if int(n[b]) > 0:
            out[b + 1] = x[b, 0]
        else:
            out[b + 1] = out[b]
    return out


def asks_of_the_row_that_another_writes(x, n):
    for b in range(len(n) - 1):
        if int(n[b]) > 0:
            n[b + 1] = 0
        else:
            n[b + 1] = 5


def meets_its_mirror_image(x, n):
    for b in range(len(n)):
        if n[b]:
            x[b] += 1
        else:
            x[len(n) - 1 - b] *= 2


def shares_a_state(x, n):
    h = x[0] * 0
    for b in range(len(n)):
        h = h * 0.5 + x[b] if int(n[b]) > 0 else h * 0
    return h


def counts_down(x, n):
    out = x.new_zeros(len(n))
    for b in range(len(n)):
        k = int(n[b])
        while k > 0:
            out[b] += 1
            k -= 1
    return out


def collects(x, n):
    out = []
    for b in range(len(n)):
        if int(n[b]) > 0:
            out.append(x[b])
        else:
            out.append(-x[b])
    return torch.stack(out)


def remembers_a_test(x, n):
    out = x.new_zeros(len(n))
    any_ = False
    for b in range(len(n)):
        if int(n[b]) < 9:
            continue
        out[b] = 1
        any_ = True
    return out + any_


def keeps_an_earlier_iterations_choice(x, n):
    out, doubled = x * 0, x * 2
    for b in range(len(n)):
        if n[b] == 1:
            chosen = doubled
        elif n[b] == 2:
            chosen = x
        out[b] = chosen[b]
    return out


def asks_if_any_was_chosen(x, n):
    return x if [1 for b in range(40) if x[b % 5, 0] > 0] else -x


def leaves(x, n):
    out = x.new_zeros(len(n))
    for b in range(len(n)):
        if int(n[b]) == 0:
            break
        out[b] = x[b, 0]
    return out


REFUSED = [
    reads_the_other_branchs_variable,
    sets_a_flag,
    reads_the_row_before,
    asks_of_the_row_that_another_writes,
    meets_its_mirror_image,
    shares_a_state,
    counts_down,
    collects,
    remembers_a_test,
    keeps_an_earlier_iterations_choice,
    asks_if_any_was_chosen,
    leaves,
]


@pytest.mark.parametrize("function", REFUSED)
def test_paths_that_depend_on_each_other_are_refused_at_their_line(function):
    with pytest.raises(Unsupported, match="A tensor's values") as refusal:
        Traced(function, EXAMPLE).kernel("cpu-baseline")
    assert {"if", "for"} & set(refusal.value.line.text.split())


# Each has a start, a change in the loop, and a use after it.
STATES = {
    "attribute": ("s = types.SimpleNamespace(v=0)", "s.v = 1", "s.v"),
    "slot": ("s = Box(0)", "s.v = 1", "s.v"),
    "element": ("s = {'v': [0]}", "s['v'][0] = 1", "s['v'][0]"),
    "set": ("s = set()", "s.add(1)", "len(s)"),
    "array": ("s = numpy.zeros(1)", "s[0] = 1", "float(s[0])"),
    "string": ("s = 'a'", "s = 'b'", "(s == 'b')"),
    "none": ("s = None", "s = x[i]", "(s is None)"),
    "helpers_global": ("remember(0)", "remember(1)", "kept"),
    "other_tensor": ("s, y = x, x * 2", "s = y", "s"),
    "constant": ("s = x[0, 0]", "s = torch.tensor(1.0)", "s"),
    "view": ("s = x[0]", "s = out[0]", "s"),
    "dim": ("s = x.shape[0]", "s = x.shape[1]", "s"),
    "position": ("s = -1", "s = i", "(1 if s >= 0 else 0)"),
    "list": ("s = []", "s.append(x[i])", "(1 if s else 0)"),
}
LOOPS = {
    "branch": "for i in range(len(n)):\n  if n[i] == 0:\n   out[i] = 1\n  else:\n   {}\n   out[i] = x[i]",
    "skip": "for i in range(len(n)):\n  if n[i] == 0:\n   continue\n  {}\n  out[i] = x[i]",
    "length": "for i in range(int(n[0])):\n  {}\n  out[i] = x[i]",
}
MODULE = """import dataclasses, types, numpy, torch
Box = dataclasses.make_dataclass("Box", ["v"], slots=True)
def remember(v):
 global kept
 kept = v
def reference(x, n):
 out = torch.zeros_like(x)
 {}
 {}
 return out + {}
"""


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("state", STATES)
def test_python_state_that_values_decide_is_refused(state, loop, tmp_path):
    start, change, use = STATES[state]
    (file := tmp_path / "own.py").write_text(MODULE.format(start, LOOPS[loop].format(change), use))
    exec(compile(file.read_text(), file, "exec"), space := {"__name__": "own"})
    with pytest.raises(Unsupported, match="decide whether this loop changes") as refusal:
        Traced(space["reference"], EXAMPLE).kernel("cpu-baseline")
    assert refusal.value.line.text.startswith("for i")


def test_a_reference_that_writes_only_for_rare_values_is_told_to_return_what_it_writes():
    def finishes(tokens, done):
        for b in range(len(tokens)):
            if tokens[b] == 50256:
                done[b] = True

    tokens, done = torch.tensor([3, 50256, 7]), torch.zeros(3, dtype=torch.bool)
    with pytest.raises(kernwright.Error, match="a tensor that it writes for other values"):
        kernwright.compile(finishes, [tokens, done], budget=0)
    fast = kernwright.compile(lambda t, d: finishes(t, d) or d, [tokens, done], budget=0)
    assert fast(tokens, done).tolist() == done.tolist() == [False, True, False]
