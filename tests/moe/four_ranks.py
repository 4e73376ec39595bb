"""Four ranks share twelve experts, and each prints its number once its results equal one device's.

Rank 2 has no token, and no token goes to rank 3.
"""

import multiprocessing
import sys

import pytest
import torch
from torch import distributed

from kernwright import Error
from kernwright.moe import experts

TOKENS = [17, 1, 0, 40]


def on_rank(rank):
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=4)
    torch.manual_seed(0)
    index = torch.multinomial(1 / torch.arange(1.0, 10).expand(sum(TOKENS), -1), 3)
    index[::5, 1] = -1
    x, weights, gradient = (torch.randn(sum(TOKENS), width) for width in (16, 3, 16))
    leaves = [x, weights, torch.randn(12, 16, 24).mT / 4, torch.randn(12, 16, 12) / 4, torch.randn(12, 24)]

    def layer(index, x, weights, gate_up, down, bias, **options):
        return experts(x, index, weights, gate_up, down, biases=(bias, None), **options)

    whole = layer(index, *(leaf.requires_grad_() for leaf in leaves))
    expected = [whole, *torch.autograd.grad(whole, leaves, gradient)]
    mine, held = slice(sum(TOKENS[:rank]), sum(TOKENS[: rank + 1])), slice(3 * rank, 3 * rank + 3)
    shares, group = [mine, mine, mine, held, held, held], distributed.group.WORLD
    own = [leaf.detach()[share].requires_grad_() for leaf, share in zip(leaves, shares[1:], strict=True)]
    out = layer(index[mine], *own, process_group=group)
    found = [out, *torch.autograd.grad(out, own, gradient[mine])]
    for ours, theirs, share in zip(found, expected, shares, strict=True):
        torch.testing.assert_close(ours, theirs[share], rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(layer(index[mine], *own, process_group=group), out)
        index[0, 0] = 13
        with pytest.raises(Error, match="On rank 0"):
            layer(index[mine], *own, process_group=group)
    distributed.destroy_process_group()
    print(rank, flush=True)


if __name__ == "__main__":
    # A first backward pass imports much, which the ranks then inherit.
    torch.set_num_threads(1)
    x = torch.ones(1, 16, requires_grad=True)
    experts(
        x, torch.tensor([[0]]), torch.ones(1, 1), torch.ones(1, 24, 16), torch.ones(1, 16, 12)
    ).sum().backward()
    ranks = [
        multiprocessing.get_context("fork").Process(target=on_rank, args=(n,), daemon=True) for n in range(4)
    ]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(100)
