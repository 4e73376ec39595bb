import copy
import itertools
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import kernwright
from kernwright.integrations import checking
from kernwright.integrations.overlap import has_overlap
from kernwright.judge.reference import precision_policy
from kernwright.problem.options import precision_with

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def scaled_softmax(x, bias, scale):
    return torch.softmax(x * scale + bias, -1)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture(scope="module")
def fast(device):
    with torch.inference_mode():
        examples = torch.randn(8, 40, device=device), torch.randn(40, device=device), 0.5
        return kernwright.compile(scaled_softmax, examples, budget=0)


def test_other_dims_layouts_and_scalars_need_no_new_kernel(fast, device):
    wide = torch.randn(66, 14, device=device)
    for x, bias, scale in [
        (torch.randn(1, 3, device=device), torch.randn(3, device=device), 2.0),
        (wide.T, wide[:, 0], -1.5),
        (wide[0].expand(5, 14), wide[0], 0.25),
        (wide[1:], wide[1], 0.25),
    ]:
        expected = scaled_softmax(x, bias, scale)
        assert_close(fast(x, bias, scale), expected)
        assert_close(fast(x, scale=scale, bias=bias), expected)
    assert len(fast.sources) == 1


def test_threads_share_one_callable(fast, device):
    calls = [
        (torch.randn(3 + n % 5, 70, device=device), torch.randn(70, device=device), n / 9) for n in range(64)
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: fast(*call), calls))
    assert_close(results, [scaled_softmax(*call) for call in calls])


def test_a_checked_kernel_comes_from_the_disk(fast, device, monkeypatch):
    monkeypatch.setattr(checking, "tune", lambda *_: pytest.fail("it was built again"))
    examples = torch.randn(8, 40, device=device), torch.randn(40, device=device), 3.0
    assert_close(kernwright.compile(scaled_softmax, examples, budget=0)(*examples), scaled_softmax(*examples))


def test_what_a_function_closes_over_is_part_of_the_cache_key():
    x = torch.randn(50)
    for factor in (2, 3):
        assert_close(kernwright.compile(lambda x: x * factor, x, budget=0)(x), x * factor)  # noqa: B023


def test_a_call_outside_the_constraints_gets_a_kernel_of_its_own():
    def halves(x):
        return {"sum": x.sum(1) if x.shape[0] > 4 else x.amax(1), "rest": [x + 1, None]}

    fast = kernwright.compile(halves, [torch.randn(8, 6)], budget=0)
    for rows, kernels in ((9, 1), (3, 2), (7, 2), (2, 2)):
        x = torch.randn(rows, 11)
        assert_close(fast(x), halves(x))
        assert len(fast.sources) == kernels


def test_overlap_is_found_as_by_comparing_each_pair():
    rng, found = random.Random(0), set()
    for _ in range(500):
        extents = [(rng.randrange(1, 60), rng.randrange(1, 12), rng.random() < 0.4) for _ in range(4)]
        pairs = itertools.permutations(extents, 2)
        expected = any(is_written and a < b + m and b < a + n for (a, n, is_written), (b, m, _) in pairs)
        assert has_overlap(extents) == expected
        found.add(expected)
    assert found == {False, True}


def test_in_place_outputs_may_overlap_inputs(device):
    def blend(a, out):
        out.copy_(a.flip(0) * 2)
        return out

    fast = kernwright.compile(
        blend, (torch.randn(30, device=device), torch.empty(30, device=device)), budget=0
    )
    for first, second in [
        (slice(0, 30),) * 2,
        (slice(0, 30), slice(7, 37)),
        (slice(0, 60, 2), slice(1, 60, 2)),
    ]:
        ours = torch.randn(60, device=device)
        theirs, out = ours.clone(), ours[second]
        assert fast(ours[first], out) is out
        blend(theirs[first], theirs[second])
        assert_close(ours, theirs)
    assert len(fast.sources) == 1
    with pytest.raises(kernwright.Error, match="expanded"):
        fast(ours, torch.zeros(1, device=device).expand(60))

    weight, out = torch.ones(60, device=device, requires_grad=True), torch.ones(60, device=device)
    loss = (weight * out).sum()
    fast(ours, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_alias_sees_an_earlier_write():
    def bump(x, y):
        x.add_(1)
        return y * 2

    fast = kernwright.compile(bump, (torch.randn(20), torch.randn(20)), budget=0)
    for length in (20, 33):
        ours = torch.randn(length)
        theirs = ours.clone()
        assert_close((fast(ours, ours), ours), (bump(theirs, theirs), theirs))
    assert len(fast.sources) == 2
    with pytest.raises(kernwright.Error, match="x and y share memory"):
        fast(ours[1:], ours[:-1])


def test_an_index_out_of_range_is_an_error():
    table = torch.randn(10, 4)
    fast = kernwright.compile(lambda table, ids: table[ids], (table, torch.tensor([1, 9, 3])), budget=0)
    assert_close(fast(table, torch.tensor([0, -1])), table[[0, 9]])
    with pytest.raises(IndexError, match="out of range") as caught:
        fast(table, torch.tensor([0, 10]))
    assert isinstance(caught.value, kernwright.Error)


def test_a_module_runs_with_its_present_weights_and_mode():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.ReLU())
    twin, x = copy.deepcopy(module), torch.randn(12, 6)
    fast = kernwright.compile(module, x, budget=0)
    for change in (
        lambda m: None,
        lambda m: setattr(m[0], "weight", torch.nn.Parameter(torch.arange(6.0))),
        lambda m: m[0].eval(),
        lambda m: m.__setitem__(1, torch.nn.Tanh()),
    ):
        change(module), change(twin)
        assert_close(fast(x), twin(x))
        assert_close(module.state_dict(), twin.state_dict())
    assert len(fast.sources) == 3


def test_a_domain_reaches_the_check():
    fast = kernwright.compile(lambda x: x * 2, torch.rand(9), budget=0, domain="0 <= x <= 1")
    assert "0 <= x <= 1" in fast.sources[0]
    with pytest.raises(kernwright.Error, match="nothing"):
        kernwright.compile(lambda x: x * 2, torch.rand(9), budget=0, domain="0 <= nothing")


def test_refusals_name_their_cause(fast):
    with pytest.raises(kernwright.Unsupported, match=r"test_compile\.py"):
        kernwright.compile(lambda x: torch.linalg.inv(x), torch.randn(4, 4))
    with pytest.raises(kernwright.Error, match="budget"):
        kernwright.compile(torch.relu, torch.randn(4), budget=-1)
    with pytest.raises(kernwright.Unsupported, match="sparse"):
        fast(torch.eye(3).to_sparse(), torch.ones(3), 1.0)


def test_importing_the_package_does_not_import_torch():
    code = "import sys, kernwright; kernwright.compile, kernwright.load; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("is_convolution", [False, True])
def test_floats_follow_pytorchs_tf32_settings(is_convolution):
    function = torch.nn.functional.conv1d if is_convolution else torch.matmul
    shapes = [(32, 64, 4096), (64, 64, 3)] if is_convolution else [(512, 256), (256, 512)]
    given = [torch.randn(shape, device="cuda") for shape in shapes]
    exact = function(*(each.double() for each in given))
    fast = kernwright.compile(lambda a, b: function(a, b), given, budget=0, libraries=False)
    for is_on in (is_convolution, not is_convolution, is_convolution):
        with precision_policy(precision_with(is_on and not is_convolution, is_on and is_convolution)):
            assert ((fast(*given) - exact).abs().max() > 1e-3) == is_on
    assert len(fast.sources) == 2 and not any("cublas" in text or "cudnn" in text for text in fast.sources)


@pytest.mark.gpu
def test_it_follows_the_current_stream_and_can_be_captured():
    def centred(x):
        return x - x.mean()

    x = torch.randn(1 << 22, device="cuda")
    fast = kernwright.compile(centred, x, budget=0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late = x + 5
        result = fast(late)
    torch.cuda.synchronize()
    assert_close(result, centred(late))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(x)
    x.uniform_(3, 4)
    graph.replay()
    assert_close(result, centred(x))


def test_a_loop_over_a_tensors_rows_keeps_its_length_free():
    def decayed(xs):
        h = torch.zeros_like(xs[0])
        for x in xs:
            h = 0.5 * h + x
        return h

    fast = kernwright.compile(decayed, [torch.randn(40, 3)], budget=0)
    for xs in (torch.randn(41, 3), torch.randn(2, 5)):
        torch.testing.assert_close(fast(xs), decayed(xs))
    assert len(fast.sources) == 1


def test_an_optimizer_step_over_lists_passes_the_check():
    def step(weights, means, gradients):
        torch._foreach_lerp_(means, gradients, 0.1)
        torch._foreach_add_(weights, means, alpha=-0.01)

    ours = [[torch.randn(3, 4), torch.randn(5)] for _ in range(3)]
    fast, eagers = kernwright.compile(step, ours, budget=0), [[t.clone() for t in each] for each in ours]
    fast(*ours), step(*eagers)
    torch.testing.assert_close(ours, eagers)


def test_a_mask_may_choose_no_rows():
    def merged(embeddings, ids, images):
        return embeddings.index_put_((ids == 9,), images)

    fast = kernwright.compile(
        merged, [torch.randn(4, 3), torch.tensor([1, 9, 9, 4]), torch.randn(2, 3)], budget=0
    )
    embeddings = torch.randn(4, 3)
    assert torch.equal(fast(embeddings.clone(), torch.arange(4), torch.randn(0, 3)), embeddings)
