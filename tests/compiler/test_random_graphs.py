"""Random graphs, shapes and schedules against eager. For a long campaign: `pytest ... --campaign 500`."""

import random

import pytest
import torch
from compiling import Traced, random_schedule
from random_graphs import exact_steps, random_arguments, random_reference, scaling_steps, seeds, smooth_steps

pytestmark = pytest.mark.needs("g++")

# Most of a small build is the compiler's start, so this many graphs share one.
GRAPHS_IN_A_BUILD = 6
FORMS = {
    "cpu": [
        "cpu-tuned",
        "hip-tuned",
        "cpu-tuned",
        "cpu-baseline",
        "cpu-tuned",
        "cuda-tuned",
        "cpu-tuned",
        "hip-baseline",
    ],
    "cuda": ["cuda-tuned"] * 7 + ["cuda-baseline"],
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_generate_tests(metafunc):
    seeds(metafunc, 4)


def built_together(rng, references, form):
    """Each reference's results."""
    print(form, *references, sep="\n")

    def together(*arguments):
        return [each.function(*arguments[2 * n : 2 * n + 2]) for n, each in enumerate(references)]

    arguments = tuple(argument for each in references for argument in each.arguments)
    schedule = random_schedule(rng, rng.randrange(3))
    return Traced(together, arguments).kernel(form, choose=schedule)(*arguments)


def test_a_random_graph_matches_eager(seed):
    rng = random.Random(seed)
    reference = random_reference(rng, smooth_steps, arguments := random_arguments(rng))
    print(reference)
    traced = Traced(reference.function, arguments)
    resized = {
        size: size if size == 1 else rng.choice([size, size + 12, 2 * size]) for size in arguments[0].shape
    }
    torch.manual_seed(seed)
    others = tuple(torch.randn([resized[size] for size in argument.shape]) for argument in arguments)
    for form in (
        "cpu-tuned",
        rng.choice(["cuda-tuned", "hip-tuned"]),
        rng.choice(["cpu-baseline", "hip-baseline"]),
    ):
        kernel = traced.kernel(form, choose=random_schedule(rng, rng.randrange(5)), rewrites=True)
        for inputs in (arguments, others):
            if traced.admits(*inputs):
                exact = reference.function(*(tensor.double() for tensor in inputs))
                for got, wanted in zip(kernel(*inputs), exact, strict=True):
                    torch.testing.assert_close(got.double(), wanted, rtol=1e-4, atol=1e-4)


def exact_reference(rng):
    """Halves end in step functions, and only so must they have eager's bits."""
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    tiny, huge = (1e-6, 2e4) if dtype is torch.float16 else (1e-20, 1e19)
    scales = rng.choice([(1,), (30,), (1, tiny), (1, huge), (tiny, 1, huge)])
    steps = ["t6.nan_to_num()", "t6.isfinite()", "t6 == t6.amax()", "t6.argmax()", "(t6 * 8).floor()"]
    steps += ["t6.clamp(-99, 99).nan_to_num().to(torch.int8)"]
    last = "t6 + 0" if dtype is torch.float32 else rng.choice(steps)
    arguments = random_arguments(rng, dtype, scales, equal=rng.choice([0, 0.5, 1]))
    return random_reference(rng, exact_steps, arguments, f"{last}, {{earlier}} > 0.5")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.sampled
def test_exact_arithmetic_has_eagers_bits(device, seed):
    rng = random.Random(seed if device == "cpu" else f"{device} {seed}")
    references = [exact_reference(rng) for _ in range(GRAPHS_IN_A_BUILD)]
    for each, got in zip(references, built_together(rng, references, FORMS[device][seed % 8]), strict=True):
        wanted = each.function(*each.arguments)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, msg=f"{{}}\n{each}".format)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.sampled
def test_tiny_and_huge_values_scale_their_results(device, seed):
    rng = random.Random(seed if device == "cpu" else f"{device} {seed}")
    scales = [rng.choice([1e-30, 1e-25, 1e-20, 1e18, 1e25, 1e31]) for _ in range(GRAPHS_IN_A_BUILD)]
    arguments = [random_arguments(rng, scales=(scale,), equal=rng.choice([0, 0.5])) for scale in scales]
    references = [
        random_reference(rng, scaling_steps, each, "t3 + 0, {earlier} * 2", 4) for each in arguments
    ]
    results = built_together(rng, references, FORMS[device][-seed % 8])
    for each, scale, got in zip(references, scales, results, strict=True):
        wanted = each.function(*(argument.double() for argument in each.arguments))
        torch.testing.assert_close(
            got, wanted, rtol=1e-5, atol=1e-5 * scale, check_dtype=False, msg=f"{{}}\n{each}".format
        )
