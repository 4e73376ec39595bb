"""Count the least that any kernel for a graph must do."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from kernwright.compiler.ir.graph import (
    Convolution,
    Graph,
    Grouped,
    Input,
    Map,
    Matmul,
    Node,
    Reduce,
    Scan,
    Scatter,
    View,
)
from kernwright.compiler.ir.loop import Loop
from kernwright.compiler.passes.narrowing import holds_codes
from kernwright.compiler.passes.rewrite import depth
from kernwright.dtypes import DType
from kernwright.problem.model import Dims

# What moving a byte costs beside arithmetic, roughly, on any target.
FLOPS_PER_BYTE = 16


@dataclass(frozen=True)
class Cost:
    """`flops` counts two for each product of a contraction, and one for any other operation on a float.
    `integer_operations` counts those on quantized integers, outside contractions.

    `dtype` is that of the largest contraction, if there is one.
    """

    read_bytes: int
    written_bytes: int
    flops: int
    dtype: DType | None
    integer_operations: int = 0


def contraction_flops(node: Matmul | Convolution, dims: Dims) -> int:
    if isinstance(node, Convolution) and node.transposed:
        image, weight = node.inputs
        return 2 * image.size.at(dims) * weight.size.at(dims) // weight.shape[0].at(dims)
    return 2 * node.size.at(dims) * depth(node).at(dims)


def _written(name: str, output: Node, dims: Dims) -> int:
    """The elements of an output that change. Scatters on an argument leave the others alone."""
    node, count, whole = output, 0, output.size.at(dims)
    while isinstance(node, Scatter):
        count += node.values.size.at(dims)
        node = node.inputs[0]
    return min(count, whole) if isinstance(node, Input) and node.name == name else whole


def cost(graph: Graph, dims: Dims) -> Cost:
    # A tensor read only through slices or gathers need not be read whole.
    written = {node: _written(name, node, dims) for name, node in graph.outputs.items()}
    touched = Counter({node: count for node, count in written.items() if count == node.size.at(dims)})
    for node in reversed(graph.nodes):
        for place, source in enumerate(node.inputs):
            part = whole = source.size.at(dims)
            if isinstance(node, View) or (isinstance(node, Map) and node.op == "cast"):
                part = touched[node] or node.size.at(dims)
            elif isinstance(node, Scatter) and place == 0:
                part = touched[node] + (node.values.size.at(dims) if node.combine else 0)
            touched[source] = min(whole, touched[source] + part)
    contractions: dict[Node, int] = {
        n: contraction_flops(n, dims) for n in graph.nodes if isinstance(n, Matmul | Convolution)
    }
    contractions |= {
        n: 2 * (n.inputs[0].size * n.shape[-1]).at(dims) for n in graph.nodes if isinstance(n, Grouped)
    }
    arithmetic = [
        n for n in graph.nodes if isinstance(n, Reduce | Scan) or (isinstance(n, Map) and n.op != "cast")
    ]
    # Arithmetic on indices is no part of the work.
    on_indices = {n for n in arithmetic if not holds_codes(n.inputs[0])}
    return Cost(
        read_bytes=sum(touched[node] * node.dtype.size for node in graph.nodes if isinstance(node, Input)),
        written_bytes=sum(written[node] * node.dtype.size for node in graph.outputs.values()),
        integer_operations=sum(
            n.inputs[0].size.at(dims)
            for n in arithmetic
            if n.dtype.family == "integer" and n not in on_indices
        ),
        flops=sum(contractions.values())
        + sum(n.counter.trips.at(dims) * cost(n.body, dims).flops for n in graph.nodes if isinstance(n, Loop))
        + sum(n.inputs[0].size.at(dims) for n in arithmetic if n.dtype.is_float),
        dtype=max(contractions, key=contractions.__getitem__).dtype if contractions else None,
    )
