"""A whole layer for one standalone source: a router, routed experts, and a shared expert."""

import torch.nn.functional as F

from kernwright.moe import plain_experts

TOP_K = 2


def moe_layer(x, router, gate_up_proj, down_proj, shared_gate_up, shared_down):
    logits, top_k_index = F.linear(x, router).topk(TOP_K)
    routed = plain_experts(x, top_k_index, logits.float().softmax(-1), gate_up_proj, down_proj)
    gate, up = F.linear(x, shared_gate_up).chunk(2, -1)
    return routed + F.linear(F.silu(gate) * up, shared_down)
