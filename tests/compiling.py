"""Compile a function with the real toolchain, run it, and compare every element with eager PyTorch."""

import tempfile
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import pytest
import torch

from kernwright import targets
from kernwright.compiler import emit
from kernwright.compiler.frontend import trace
from kernwright.compiler.ir.graph_text import verify
from kernwright.compiler.lowering.plan import make_plan
from kernwright.problem import abi
from kernwright.problem.read import problem_from_callable
from kernwright.problem.readers.callables import OtherProblem

# "cuda" is a real device where there is one; "hip" runs in the emulator at 64 lanes.
FORMS = ["cpu-baseline", "cpu-tuned", "cuda-tuned", "hip-baseline", "hip-tuned"]
IN_A_CAMPAIGN = pytest.mark.skipif("not config.getoption('campaign')", reason="runs with --campaign 1")
ON_A_GPU = pytest.param("cuda-tuned", marks=pytest.mark.gpu)
_GUARD, _POISON = 64, 0x7F


@cache
def target_for(kind, arch=None):
    return targets.resolve(targets.TargetOptions(target=kind, arch=arch))


@dataclass
class Traced:
    """A function with its example arguments, traced once for all targets."""

    function: object
    examples: tuple
    kind: str = "cpu"
    trace: object = trace

    @cached_property
    def callable(self):
        return problem_from_callable(self.function, self.examples)

    @cached_property
    def graph(self):
        graph = self.trace(self.callable.problem, self.kind)
        verify(graph)
        return graph

    def kernel(self, form, arch=None, choose=None, rewrites=False):
        """`choose(plan)` gives the schedule."""
        kind, variant = form.split("-")
        target = target_for(kind, arch)
        command = targets.build_command(target, f"kernel{target.suffix}")
        if variant == "baseline":
            return Kernel(self, target, emit.baseline(self.graph, target, command))
        plan = make_plan(self.graph, target, rewrites=rewrites)
        return Kernel(
            self, target, emit.tuned(plan, choose(plan) if choose else plan.default_schedule(), command)
        )

    def admits(self, *arguments):
        try:
            values = self.callable.arguments(arguments)
        except OtherProblem:
            return False
        return self.graph.problem.admits({name: values[name] for name in self.graph.problem.dims})


@dataclass
class Kernel:
    traced: Traced
    target: object
    source: str

    def build(self, builder=None, **options):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"kernel{self.target.suffix}")
            path.write_text(self.source)
            return (builder or targets.build)(path, self.target, **options)

    @cached_property
    def library(self):
        signature = abi.signature(self.traced.graph.problem, self.target.kind)
        return targets.Library(self.build(device_compile=False).library, signature)

    def run(self, *arguments, misaligned=False):
        """The status, what the function would return, and its arguments afterwards."""
        problem = self.traced.graph.problem
        is_real_gpu = self.target.kind != "cpu" and self.target.execution == "native"
        device = "cuda" if is_real_gpu else "cpu"
        values = self.traced.callable.arguments(arguments)
        dims = {name: values[name] for name in problem.dims}
        blocks = []

        def guarded(size, skew):
            block = torch.full([size + 2 * _GUARD + skew], _POISON, dtype=torch.uint8, device=device)
            blocks.append((block, _GUARD + skew, size))
            return block[_GUARD + skew : _GUARD + skew + size]

        for tensor in problem.tensors:
            shape, dtype = tensor.shape_at(dims), getattr(torch, tensor.dtype.value)
            memory = guarded(torch.Size(shape).numel() * dtype.itemsize, dtype.itemsize * misaligned)
            placed = memory.view(dtype).view(shape)
            values[tensor.name] = (
                placed if tensor.access == "out" else placed.copy_(values[tensor.name].detach())
            )
        workspace = guarded(self.library.workspace_bytes(*dims.values()), 0)
        signature = abi.signature(problem, self.target.kind)
        passed = [values[p.name].data_ptr() if p.is_pointer else values[p.name] for p in signature]
        status = self.library.solve_ex(*passed, workspace=workspace.data_ptr())
        assert self.library.synchronize() is None
        for block, start, size in blocks:
            assert (block[:start] == _POISON).all() and (block[start + size :] == _POISON).all()
        tensors = {tensor.name: values[tensor.name].cpu() for tensor in problem.tensors}
        return status, self.traced.callable.result(tensors), tensors

    def __call__(self, *arguments, **options):
        status, result, _ = self.run(*arguments, **options)
        assert status == abi.Status.OK
        return result

    def check(self, *arguments, misaligned=False, **tolerance):
        """Results and arguments must end as eager leaves them."""
        status, result, tensors = self.run(*arguments, misaligned=misaligned)
        assert status == abi.Status.OK
        copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
        with torch.no_grad():
            expected = self.traced.function(*copies)
        assert_close(result, expected, **tolerance)
        for name, value in self.traced.callable.arguments(copies).items():
            if name in tensors:
                assert_close(tensors[name], value, **tolerance)


def assert_close(actual, expected, units=16):
    """Integers exactly. Floats within some rounding units of the element, or of its tensor's typical size."""
    leaves = torch.utils._pytree.tree_leaves
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        if wanted is None or not wanted.is_floating_point():
            torch.testing.assert_close(got, wanted, rtol=0, atol=0)
            continue
        if wanted.itemsize == 1:
            torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)
            continue
        finite = wanted[wanted.isfinite()].detach().double()
        typical = float(finite.square().mean().sqrt()) if finite.numel() else 0
        bound = torch.finfo(wanted.dtype).eps * (units if wanted.itemsize > 2 else units / 4)
        torch.testing.assert_close(got, wanted, rtol=bound, atol=bound * typical, equal_nan=True)


def check_everywhere(function, *arguments, forms=FORMS, **tolerance):
    traced = Traced(function, arguments)
    for form in forms:
        traced.kernel(form).check(*arguments, **tolerance)


def random_schedule(rng, moves=6):
    """For `choose`: a random walk from the default schedule."""

    def choose(plan):
        schedule = plan.default_schedule()
        for name, space in plan.spaces.items():
            settings = schedule.of(name)
            for _ in range(moves):
                settings = rng.choice(space.neighbours(settings) or [settings])
            schedule = schedule.with_settings(name, settings)
        return schedule

    return choose


def with_knobs(**values):
    """For `choose`: the default schedule with these knobs set in every step that has them."""

    def choose(plan):
        schedule = plan.default_schedule()
        for name, settings in schedule.steps:
            own = {knob: value for knob, value in values.items() if hasattr(settings, knob)}
            schedule = schedule.with_settings(name, replace(settings, **own))
        return schedule

    return choose
