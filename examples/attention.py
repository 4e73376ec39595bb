"""Causal attention with capped scores, as in Gemma 2. The README builds it."""

import torch


def attention(q, k, v):
    scores = 50 * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 50)
    token = torch.arange(q.shape[2], device=q.device)
    return scores.masked_fill(token > token[:, None], -torch.inf).softmax(-1) @ v


def get_inputs(B=1, H=8, N=1024, D=64):
    return [torch.randn(B, H, N, D) for _ in "qkv"]
