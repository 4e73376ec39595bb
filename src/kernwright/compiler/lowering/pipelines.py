"""Turn each `Pipeline` into loops, waits and barriers, with its copies running ahead of their use."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kernwright.compiler.ir import kernel as k
from kernwright.compiler.ir.atoms import CP_ASYNC
from kernwright.compiler.ir.index import ZERO, Index
from kernwright.compiler.ir.kernel_walk import blocks_of, functions_in, statements_in
from kernwright.compiler.ir.tiles import Variable, compare


def expand_pipelines(procedure: k.Procedure) -> k.Procedure:
    functions = {
        function: replace(function, body=_expanded(function.body, {}))
        for function in functions_in(procedure.body)
        if any(isinstance(each, k.Pipeline) for each in statements_in(function.body))
    }
    return replace(procedure, body=_expanded(procedure.body, functions)) if functions else procedure


def _expanded(block: k.Block, functions: dict[k.Function, k.Function]) -> k.Block:
    statements: list[k.Statement] = []
    for statement in block:
        parts: dict[str, Any] = {name: _expanded(b, functions) for name, b in blocks_of(statement).items()}
        if isinstance(statement, k.Launch):
            parts["function"] = functions.get(statement.function, statement.function)
        changed = replace(statement, **parts)
        statements += _multistage(changed) if isinstance(changed, k.Pipeline) else [changed]
    return tuple(statements)


def _multistage(pipeline: k.Pipeline) -> k.Block:
    """One barrier a step: it shows that this stage is full, and that the one before it is free again."""
    steps, stages, turn = pipeline.steps or pipeline.step.extent, pipeline.stages, Variable("turn")
    is_asynchronous = any(
        isinstance(each, k.Copy) and each.via is CP_ASYNC for each in statements_in(pipeline.produce)
    )

    def at(step: Index, block: k.Block) -> k.Block:
        return k.Define(pipeline.step, step), k.Define(pipeline.stage, pipeline.step.index % stages), *block

    def produce(step: Index) -> k.Block:
        # An empty group keeps the count that `Await` relies on.
        return k.If(compare(step, "<", steps), at(step, pipeline.produce)), *[k.Commit()] * is_asynchronous

    each_turn = (
        *[k.Await(stages - 2)] * is_asynchronous,
        k.Barrier(),
        *produce(turn.index + stages - 1),
        *at(turn.index, pipeline.body),
    )
    return (
        k.For((k.Range(turn, ZERO, stages - 1),), "unrolled", body=produce(turn.index)),
        k.For((k.Range(turn, ZERO, steps),), body=each_turn),
        k.Barrier(),
    )
