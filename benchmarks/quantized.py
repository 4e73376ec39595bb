"""Quantized products against the fastest that PyTorch has for each.

    python benchmarks/quantized.py --target cuda             # every row of that target
    python benchmarks/quantized.py int4_1 fp8 --sweep 4      # also the cost model's next choices

The references are those of tests/quantized_cases.py. Every kernel passes the judge before it is timed.
It and its peers take turns on the judge's clock, which flushes a GPU's L2 before each call.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from kernwright import targets
from kernwright.compiler.frontend import trace
from kernwright.compiler.lowering.knobs import Schedule
from kernwright.judge import Judge, floor
from kernwright.judge.clock import Clock, CudaClock, Turn
from kernwright.problem import abi
from kernwright.problem.read import problem_from_callable
from kernwright.search.workshop import Workshop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import quantized_cases as q

Call = Callable[[], object]
_ROUNDS, _TURN = 5, Turn(warmup=1, samples=5)


def tinygemm(function, arguments, m, n, k) -> Call:
    packed = torch._convert_weight_to_int4pack(q.u8(n, k // 2), 8)
    x, scales_and_zeros = q.tokens(m, k), q.scales(k // 128, n, 2)
    return lambda: torch._weight_int4pack_mm(x, packed, 128, scales_and_zeros)


def bf16_product(function, arguments, m, n, k) -> Call:
    x, w = q.tokens(m, k), q.tokens(n, k)
    return lambda: x @ w.T


def scaled_mm(function, arguments, m, n, k) -> Call:
    operands = q.CASES[q.scaled_mm](m, n, k)
    return lambda: q.scaled_mm(*operands)


def bare_int_mm(function, arguments, m, n, k) -> Call:
    """cuBLAS's product alone, without the scales."""
    x, w = q.i8(m, k), q.i8(n, k)
    return lambda: torch._int_mm(x, w.t())


def compiled(function, arguments, m, n, k) -> Call:
    torch.compiler.reset()
    fast = torch.compile(function, mode="max-autotune-no-cudagraphs" if n else None, dynamic=False)
    return lambda: fast(*arguments)


def reading(function, arguments, m, n, k) -> Call:
    """Only the bytes of the arguments, by the judge's own probe."""
    target, size = (
        targets.resolve(targets.TargetOptions("cpu")),
        sum(each.nbytes for each in arguments) >> 13 << 13,
    )
    probe = targets.build(Path(floor.__file__).with_name("floor_probe.cpp"), target)
    signature = [
        abi.Parameter("char*", "data"),
        abi.Parameter("long long", "size"),
        abi.Parameter("int", "mode"),
    ]
    library, data = targets.Library(probe.library, signature), torch.ones(size, dtype=torch.uint8)
    return lambda: library.solve(data.data_ptr(), size, 0)


def fp32_product(function, arguments, m, n, k) -> Call:
    x, w = torch.randn(m, k), torch.randn(n, k)
    return lambda: x @ w.T


def eager(function, arguments, m, n, k) -> Call:
    return lambda: function(*arguments)


@dataclass(frozen=True)
class Row:
    """`sizes` are the tokens, the weights' lines and their length."""

    function: Callable[..., object]
    sizes: tuple[int, int, int]
    peers: tuple[Callable[..., Call], ...]
    kind: str = "cuda"
    in_float32: bool = False

    def arguments(self) -> tuple[torch.Tensor, ...]:
        m, _, k = self.sizes
        given = q.CASES[self.function](*self.sizes) if self.function in q.CASES else (q.tokens(m, k),)
        return tuple(each.float() if self.in_float32 and each.is_floating_point() else each for each in given)


def _tokens(count: int) -> tuple[int, int, int]:
    return count, 14336, 4096


ROWS = {
    **{f"int4_{m}": Row(q.rows_of_int32, _tokens(m), (tinygemm, bf16_product)) for m in (1, 16, 64, 256)},
    "int4_4096": Row(q.rows_of_int32, _tokens(4096), (bf16_product,)),
    **{
        f"{function.__name__}_{m}": Row(function, _tokens(m), (tinygemm if m == 1 else bf16_product,))
        for function in (q.gptq, q.awq, q.mxfp4, q.nf4, q.q4_0)
        for m in (1, 4096)
    },
    **{
        f"int4_by_fp32_{m}": Row(q.rows_of_int32, _tokens(m), (fp32_product,), in_float32=True)
        for m in (1, 16)
    },
    "int8_weights_1": Row(q.bytes_by_rows, _tokens(1), (bf16_product,)),
    "fp8_16": Row(q.scaled_mm, _tokens(16), (scaled_mm,)),
    "fp8": Row(q.scaled_mm, _tokens(4096), (scaled_mm,)),
    "fp8_blocks": Row(q.fp8_in_blocks, _tokens(4096), (scaled_mm,)),
    "int8": Row(q.int_mm, _tokens(4096), (compiled, bare_int_mm)),
    "rows_to_fp8": Row(q.rows_to_fp8, (16384, 0, 4096), (compiled,)),
    # 100 MB of weights, which no cache holds.
    "cpu_int8_1": Row(q.int8_gemv, (1, 24576, 4096), (reading,), "cpu"),
    "cpu_q8_0_1": Row(q.q8_0_by_q8_0, (1, 24576, 4096), (reading,), "cpu"),
    "cpu_q4_0_1": Row(q.q4_0_by_q8_0, (1, 49152, 4096), (reading,), "cpu"),
    "cpu_int4_by_bf16_1": Row(q.rows_of_int32, (1, 49152, 4096), (reading,), "cpu"),
    "cpu_int4_by_bf16_16": Row(q.rows_of_int32, (16, 4096, 4096), (bf16_product,), "cpu"),
    "cpu_int8": Row(q.int_mm, (512, 4096, 4096), (fp32_product, eager), "cpu"),
}


def schedules(workshop: Workshop, sweep: int) -> dict[str, Schedule]:
    """The default first, and then what the search would try next in the last step."""
    name, space = list(workshop.plan.spaces.items())[-1]
    name, space = next(
        ((n, s) for n, s in workshop.plan.spaces.items() if hasattr(s, "tiles")), (name, space)
    )
    default = workshop.default.of(name)
    found = {"default": workshop.default}
    for settings in space.neighbours(default)[:sweep]:
        changes = [
            f"{knob}={value}" for knob, value in asdict(settings).items() if value != getattr(default, knob)
        ]
        found[" ".join(changes)] = workshop.default.with_settings(name, settings)
    return found


def launcher(source: Path, target, problem, values: Mapping[str, object]) -> Call:
    signature, dims = abi.signature(problem, target.kind), {name: values[name] for name in problem.dims}
    library = targets.Library(targets.build(source, target).library, signature)
    outputs = {
        t.name: torch.empty(t.shape_at(dims), dtype=getattr(torch, t.dtype.value)) for t in problem.outputs
    }
    held = {**values, **outputs}
    workspace = torch.empty(library.workspace_bytes(*dims.values()), dtype=torch.uint8)
    passed = [held[p.name].data_ptr() if p.is_pointer else held[p.name] for p in signature]
    return lambda: (library.solve_ex(*passed, workspace=workspace.data_ptr()), outputs)


def timed(calls: Mapping[str, Call], clock: Clock) -> dict[str, list[float]]:
    """Each round's median, in milliseconds."""
    rounds = [
        {name: statistics.median(clock.run(call, _TURN)) for name, call in calls.items()}
        for _ in range(_ROUNDS)
    ]
    return {name: [each[name] for each in rounds] for name in calls}


def measure(name: str, sweep: int, arch: str | None) -> None:
    row = ROWS[name]
    target = targets.resolve(targets.TargetOptions(row.kind, arch))
    with torch.device(row.kind):
        arguments = row.arguments()
        peers = {peer.__name__: peer(row.function, arguments, *row.sizes) for peer in row.peers}
    given = problem_from_callable(row.function, arguments)
    graph, calls = trace(given.problem, row.kind), {}
    with Workshop(graph, target, os.cpu_count() or 1) as workshop, Judge(graph.problem, target) as judge:
        sources = {label: workshop.tuned(schedule) for label, schedule in schedules(workshop, sweep).items()}
        for label, source in sources.items():
            if failure := judge.check(source.wait()).failure:
                print(f"  FAILED {label}: {failure}")
                continue
            with torch.device(row.kind):
                calls[label] = launcher(source.path, target, graph.problem, given.arguments(arguments))
    clock = CudaClock(0) if row.kind == "cuda" else Clock()
    times = timed(calls | peers, clock)
    clock.close()
    best = min(statistics.median(times[peer]) for peer in peers)
    print(f"{name}: {row.function.__name__}, {' x '.join(map(str, row.sizes))}, on {target.hardware.name}")
    for label, each in times.items():
        median = statistics.median(each)
        print(
            f"  {median:8.4f} ms ({min(each):.4f} to {max(each):.4f}) {best / median:5.2f}x  {label}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {', '.join(ROWS)}")
    parser.add_argument(
        "--target", choices=("cuda", "cpu"), default="cuda", help="whose rows, if none is named"
    )
    parser.add_argument("--sweep", type=int, default=0, help="time this many more schedules")
    parser.add_argument("--arch", help="such as avx2")
    arguments = parser.parse_args()
    for name in arguments.rows or [name for name, row in ROWS.items() if row.kind == arguments.target]:
        measure(name, arguments.sweep, arguments.arch)


if __name__ == "__main__":
    main()
