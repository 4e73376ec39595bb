"""Random graphs, shapes and schedules against eager. For a long campaign: `pytest ... --campaign 2000`."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import Traced, random_schedule

EXTENTS = [1, 2, 3, 4, 5, 8, 12, 16, 17, 33, 64]


def weights(like, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=like.dtype).cos().view(shape) / 8


SCOPE = {"torch": torch, "F": F, "weights": weights}


def random_step(rng, x, others):
    """One line of a reference that applies to `x`. None of them is discontinuous or ill-conditioned."""
    dim = rng.randrange(x.dim()) if x.dim() else None
    size, keep = x.shape[dim] if x.dim() else 0, rng.random() < 0.6
    steps = ["x.tanh()", "x.sigmoid()", "x * 0.5 + 1", "F.gelu(x)", "x.abs()", "x.clamp(-1, 1)", "x[None]"]
    for name, other in others.items():
        if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], other.shape[::-1], strict=False)):
            steps += [f"x + {name}", f"x * {name}.tanh()", f"torch.maximum(x, {name})"]
    if dim is not None:
        dims, order = rng.sample(range(x.dim()), rng.randint(1, x.dim())), rng.sample(range(x.dim()), x.dim())
        cut, shift = rng.randrange(size), rng.randint(-3, 3)
        steps += [
            *(f"x.{kind}({dims}, keepdim={keep})" for kind in ("mean", "amax", "logsumexp")),
            f"x.var({dims}, correction=0, keepdim={keep})",
            f"x - x.mean({dims}, keepdim=True)",
            f"x.softmax({dim})",
            f"x.cumsum({dim}) / 8",
            f"x.flip({dim}).cumsum({dim}).flip({dim}) / 8",
            f"F.pad(x.cumsum(-1), ({rng.randint(1, 4)}, 0), value=0.5) / 8",
            f"x.permute({order})",
            f"x.flatten({dim})",
            f"x.flip({dims})",
            f"x.roll({shift}, {dim})",
            f"x.select({dim}, {cut})",
            f"x[{':, ' * dim}{cut}::{rng.randint(1, 3)}]",
            f"torch.cat([x, x.exp().log1p()], {dim})",
            f"F.pad(x, ({rng.randint(0, 3)}, {rng.randint(0, 3)}), value=0.5)",
            f"x.sort({dim})[0]",
            f"x.gather({dim}, x.argmax({dim}, keepdim=True))",
        ]
        steps += [f"x.unflatten({dim}, ({part}, -1))" for part in (2, 3, 4) if size % part == 0]
        steps += [f"x.unfold({dim}, 3, {rng.randint(1, 2)}).mean(-1)"] * (size >= 3)
    if x.dim() >= 2:
        steps += [f"x.tril({rng.randint(-2, 2)})", "x.tanh() @ x.transpose(-1, -2).tanh() / 8"]
        steps += [f"(x @ weights(x, {x.shape[-1]}, 24) / 2 + 1).mean({dims}, keepdim={keep})"] * 2
    if x.dim() in (3, 4):
        steps += [f"F.{kind}_pool2d(x, 3, {rng.randint(1, 4)}, 1)" for kind in ("max", "avg")] * 2
        window = f"3, 3), stride={rng.choice([1, 1, 2])}, padding=1)"
        for layer in (
            f"conv2d(x, weights(x, 14, {x.shape[-3]}",
            f"conv_transpose2d(x, weights(x, {x.shape[-3]}, 14",
        ):
            steps += [f"F.{layer}, {window}", f"F.{layer}, {window}.mean({dims}, keepdim={keep})"]
            steps += [f"F.avg_pool2d(F.{layer}, {window}, 4)"] * (min(x.shape[-2:]) >= 8)
    return rng.choice(steps)


def random_reference(rng):
    shape = [rng.choice(EXTENTS) for _ in range(rng.randint(1, 4))]
    while torch.Size(shape).numel() > 20_000:
        shape.pop(0)
    if len(shape) < 3 and rng.random() < 0.3:
        shape[-1] = rng.choice([259, 520, 1027])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    arguments = tuple(
        torch.randn(s, generator=generator) for s in (shape, shape[rng.randrange(len(shape)) :])
    )
    values, lines = {"a": arguments[0], "b": arguments[1]}, []
    while len(lines) < 7:
        source = rng.choice([*values, *[list(values)[-1]] * 6])
        step = random_step(rng, values[source], values)
        value = eval(step, {**SCOPE, "x": values[source], **values})
        if value.numel() <= 60_000 and value.dim() <= 5:
            values[name := f"t{len(lines)}"] = value
            lines.append(f"    x = {source}; {name} = {step}")
    text = "\n".join(["def reference(a, b):", *lines, f"    return t6 + 0, t{rng.randrange(6)} * 2"])
    scope = dict(SCOPE)
    exec(text, scope)
    return text, scope["reference"], arguments


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("campaign") or 10))


@pytest.mark.needs("g++")
def test_a_random_graph_matches_eager(seed):
    rng = random.Random(seed)
    text, reference, arguments = random_reference(rng)
    print(text, [tuple(argument.shape) for argument in arguments])
    traced = Traced(reference, arguments)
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
                exact = reference(*(tensor.double() for tensor in inputs))
                for got, wanted in zip(kernel(*inputs), exact, strict=True):
                    torch.testing.assert_close(got.double(), wanted, rtol=1e-4, atol=1e-4)
