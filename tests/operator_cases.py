"""Small references that between them use every primitive and every kind of schedule.

A tensor is described as "dims:dtype". Letters are dims that vary between runs; an index tensor adds "<bound".
"""

import torch
import torch.nn.functional as F

SIZES = {
    "example": {"B": 3, "C": 8, "H": 12, "W": 16, "M": 6, "N": 160, "K": 24, "L": 40000},
    "odd": {"B": 2, "C": 12, "H": 9, "W": 21, "M": 11, "N": 2053, "K": 7, "L": 70001},
    "tiny": {"B": 1, "C": 4, "H": 5, "W": 5, "M": 1, "N": 1, "K": 1, "L": 3},
}


def make_arguments(specs, sizes="example"):
    generator = torch.Generator().manual_seed(0)

    def size(word):
        return SIZES[sizes].get(word) or int(word)

    def make(spec):
        if not isinstance(spec, str):
            return spec
        spec, _, bound = spec.partition("<")
        dims, _, dtype = spec.partition(":")
        shape = [size(word) for word in dims.split()]
        dtype = getattr(torch, dtype or ("int64" if bound else "float32"))
        if dtype.is_floating_point:
            return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
        if bound or dtype is torch.bool:
            return torch.randint(size(bound or "2"), shape, generator=generator).to(dtype)
        return torch.randint(-100, 100, shape, generator=generator).to(dtype)

    return tuple(map(make, specs))


def rms_norm(x, w):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype) * w


def add_rms_norm(x, residual, w):
    h = x + residual
    return rms_norm(h, w), h


def rotary(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def in_place(x, y, out):
    out[:, 1:] = x[:, :-1] * 2
    out[:, 0] = -1
    x.copy_(x.flip(1) + y)
    y.mul_(y).sub_(y.mean(1, keepdim=True))


def integer_arithmetic(a, b):
    b = b | 1
    return (
        a * a * a * a * a + b,
        a // b,
        a % b,
        torch.fmod(a, b),
        a.div(b, rounding_mode="trunc"),
        -a.abs(),
        a << 3,
        a >> 2,
        a ^ ~b,
    )


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def batch_norm(x, mean, w, b):
    variance = mean.abs() + 1
    trained = F.batch_norm(x, mean.clone(), variance.clone(), w, b, training=True)
    return trained, F.batch_norm(x, mean, variance, w, b)


def scatters(x, index, source):
    added = x.scatter_add(1, index, source)
    return added, x.scatter_reduce(1, index, source, "amax", include_self=False), x.scatter(1, index, 2.5)


def selections(x, chosen, source):
    with_nan = x.masked_fill(x > 1.5, torch.nan)
    return *with_nan.median(1), with_nan.nanmedian(), x.masked_scatter(chosen, source)


def distances(x, y, bags):
    far = torch.hypot(x.relu() * 1e30, y[0].relu() * 1e30) / 1e30
    return far, torch.cdist(x, y, p=1), F.embedding_bag(bags, x, padding_idx=0)


CASES = {
    "arithmetic": (
        lambda x, y, a: (a * x + y / 3 - x * y, torch.where(x > y, x, 0.5), x.clamp(-1, 1)),
        "M N",
        "N",
        1.5,
    ),
    "activations": (lambda x: (F.gelu(x), F.silu(x), F.mish(x), F.softplus(x), F.elu(x), x.tanh()), "M N"),
    "libm": (
        lambda x: (x.sin(), x.atan2(x + 1), x.abs().pow(1.7), x.abs().log2(), x.round(), x.erfc()),
        "M N",
    ),
    "doubles": (
        lambda x, y: ((x * y).exp().log1p(), x.softmax(1), x.var(0, correction=0)),
        "M N:float64",
        "M 1",
    ),
    "halves": (lambda a, b: (F.silu(a) * a, (a + b).to(torch.float16), b * b), "M N:bfloat16", "M N:float16"),
    "int32": (integer_arithmetic, "M N:int32", "M N:int32"),
    "int8 and int64": (
        lambda a, b: (a * a + 100, a + b, a.sum(1), b.amax(1), a.to(torch.uint8) > 9),
        "M N:int8",
        "M N:int64",
    ),
    "booleans": (
        lambda p, x: (p & (x > 0), p.any(1), p.all(0), x.masked_fill(~p, 0), p.sum(), p + p),
        "M N:bool",
        "M N",
    ),
    "softmax": (lambda x: x.softmax(-1), "M N"),
    "softmax gradient": (
        lambda x, y: torch.ops.aten._softmax_backward_data(x, y.softmax(1), 1, x.dtype),
        "M N",
        "M N",
    ),
    "long softmax": (lambda x: x.log_softmax(-1), "1 L"),
    "softmax over channels": (lambda x: x.softmax(1), "B C H W:bfloat16"),
    "rms norm": (add_rms_norm, "M N:bfloat16", "M N:bfloat16", "N:bfloat16"),
    "layer norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), "M N", "N", "N"),
    "group norm": (lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)), "B C H W", "C", "C"),
    "batch norm": (batch_norm, "B C H W", "C", "C", "C"),
    "column sums": (lambda x: (x.sum(0), x.std(0, correction=0), x.argmin(0)), "N K"),
    "whole reductions": (lambda x, y: (F.mse_loss(x, y), x.max(), x.argmax(), x.var()), "L", "L"),
    "middle axes": (lambda x: (x.amin((0, 2)), x.logsumexp(2), (x / 4 + 1).prod(1)), "B C H W"),
    "arg reductions": (lambda x: (*x.max(1), x.argmin(1)), "M N:float16"),
    "cross entropy": (
        lambda x, t: (F.cross_entropy(x, t, reduction="none"), F.cross_entropy(x, t)),
        "M N",
        "M<N",
    ),
    "scans": (
        lambda x: (x.cumsum(1), (x / 50 + 1).cumprod(0), *x.cummax(1), x.flip(1).cumsum(1).flip(1)),
        "M N",
    ),
    "suffix and exclusive scans": (
        lambda x, y, z, w: (
            x.flip(1).cumsum(1).flip(1) * x,
            torch.cat([y[:, :1] * 0, y[:, :-1].cumsum(1)], 1),
            F.pad((z / 50 + 1).cumprod(0), (0, 0, 2, 0), value=3.0),
            w.flip(0).cummax(0)[0].flip(0),
        ),
        *["M N"] * 3,
        "M N:bfloat16",
    ),
    "long scans": (
        lambda x, y, z: ((x * 2).cumsum(1) + x, y.cumsum(0), z.cummax(0)[0]),
        "B N:int32",
        "N 3:int32",
        "N",
    ),
    "transposes": (lambda a, b, c: (a.T + b, c.T.sum(1), b.T.contiguous()), "K N", "N K", "H W"),
    "rotary": (rotary, "B H 32", "H 32", "H 32"),
    "slices": (lambda x: (x[:, 1:, ::2] + 1, x[:, -1], x.roll(3, 2), x.repeat(1, 2, 1), x.triu(1)), "C H W"),
    "pads": (
        lambda x: (
            F.pad(x, (2, 1, 0, 3), value=7),
            F.pad(x, (2, 3, 1, 1), "reflect"),
            torch.cat([x, x * 2], 1),
        ),
        "C H W",
    ),
    "in place": (in_place, "M W", "M W", "M W"),
    "max pool": (
        lambda x: (F.max_pool2d(x, 3, 2, 1), *F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)),
        "B C H W",
    ),
    "average pool": (
        lambda x: (F.avg_pool2d(x, 7, 1, 3, count_include_pad=False), F.adaptive_avg_pool2d(x, (3, 4))),
        "B C H W",
    ),
    "sparse pools": (
        lambda x, y: (
            F.max_pool2d(x.tanh(), 4),
            F.max_pool2d(y, (2, 5), (1, 3), 1),
            F.avg_pool2d(x, 5, 5, 2),
        ),
        "B C H W",
        "B C H W:float16",
    ),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=8), "B 8 H W:bfloat16", "8 1 3 3:bfloat16"),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=2).relu(), "B 8 H W", "6 4 3 3", "6"),
    "transposed convolution": (
        lambda x, w: F.conv_transpose1d(x, w, None, 3, 2, 1, dilation=2),
        "B C W",
        "C 5 4",
    ),
    "matmul": (lambda a, b, c: ((a @ b + c).relu(), b.T @ a[0]), "M K", "K N", "N"),
    "attention": (attention, "B 2 H K", "B 2 H K", "B 2 H K"),
    "gathers": (
        lambda x, i, j: (x[i], F.embedding(i, x).sum(1), x.gather(1, j), x[:, j[0]]),
        "M N",
        "H W<M",
        "M K<N",
    ),
    "scatters": (scatters, "M K", "M W<K", "M W"),
    "sorting": (lambda x: (*x.sort(dim=1, stable=True), *x.topk(3, 0)), "H N"),
    "selections": (selections, "H W", "H W:bool", "C H W"),
    "distances": (distances, "M K", "H K", "H W<M"),
    "odd rows": (
        lambda x, w: (rms_norm(x, w), x.argmax(1), x.softmax(1), x.flatten().relu()),
        "M 1027:bfloat16",
        "1027:bfloat16",
    ),
    "constants": (lambda x: x * torch.tensor([1.0, -2.0, 0.5]) + torch.arange(x.shape[0])[:, None], "M 3"),
}
