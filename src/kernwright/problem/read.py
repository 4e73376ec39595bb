"""The ways to get a `Problem`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernwright.errors import BadInput
from kernwright.problem.abi import Parameter
from kernwright.problem.model import Problem
from kernwright.problem.options import ProblemOptions
from kernwright.problem.readers import flat
from kernwright.problem.readers.adapter_file import read_adapter, record_of
from kernwright.problem.readers.callables import problem_from_callable
from kernwright.problem.readers.reference_file import ReferenceFile
from kernwright.problem.source.entry import Entry, choose_entry
from kernwright.problem.source.published import reference_in
from kernwright.problem.source.script import Script
from kernwright.problem.source.signature import element_dtype, is_integer, parse_signature
from kernwright.problem.source.usage import parameters_of

__all__ = ["ProblemOptions", "problem_from_callable", "read_for_kernel", "read_problem"]


def read_problem(path: Path | str, options: ProblemOptions | None = None) -> Problem:
    """Reads a function, a module, a benchmark's definition or a `ref.py`. No input or weight is allocated."""
    script, options = Script(reference_in(Path(path))), options or ProblemOptions()
    if record := record_of(script):
        return read_adapter(script, record, options)
    return ReferenceFile(script, options).read()[0]


def read_for_kernel(
    kernel: Path, ref: Path, options: ProblemOptions | None = None, ptr_size: int | None = None
) -> Problem:
    """As `read_problem`, but the kernel's `solve` says what a hand-written reference leaves unsaid.

    `ptr_size` is the length of every buffer, for a flat reference where the dims do not give it.
    """
    if ptr_size is not None and ptr_size < 1:
        raise BadInput(f"--ptr-size is {ptr_size}.", "Give the number of elements in the largest tensor.")
    signature = parse_signature(kernel)
    script, options = Script(reference_in(ref)), options or ProblemOptions()
    if record := record_of(script):
        return read_adapter(script, record, options)
    entry = choose_entry(script, options.entry)

    def shaped() -> Problem:
        return ReferenceFile(script, _informed(options, script, entry, signature)).read()[0]

    def flattened() -> Problem:
        return flat.FlatReader(ReferenceFile(script, options), signature, ptr_size).read()

    if script.binds("get_inputs") or not flat.takes_flat_buffers(entry, signature):
        return shaped()
    is_flat = ptr_size is not None and flat.uses_its_dims(entry, signature)
    first, second = (flattened, shaped) if is_flat else (shaped, flattened)
    try:
        return first()
    except BadInput:
        with contextlib.suppress(BadInput):
            return second()
        raise


def _informed(
    options: ProblemOptions, script: Script, entry: Entry, signature: Sequence[Parameter]
) -> ProblemOptions:
    """The options, with the types, the scalars and the output's name that `solve` shows."""
    if entry.function is None or script.binds("get_inputs"):
        return options
    taken = {parameter.arg for parameter in parameters_of(entry.function)}
    own = [parameter for parameter in signature if parameter.name in taken]
    is_stated = options.dtype is not None
    dtypes = {p.name: flat.pointer_dtype(p, options) for p in own if p.is_pointer and not is_stated}
    numbers = [p.name for p in own if not p.is_pointer and not is_integer(p) and element_dtype(p)]
    results = [p.name for p in signature if p.is_pointer and not p.is_const and p.name not in taken]
    return replace(
        options,
        dtypes={**dtypes, **options.dtypes},
        floats=(*options.floats, *numbers),
        output_name=results[0] if len(results) == 1 else options.output_name,
    )
