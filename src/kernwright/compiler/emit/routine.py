"""What every step's source shares: the names of its parameters, and how the entry point calls it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernwright.compiler.emit.code import Code, Lines, Names, comment_text
from kernwright.compiler.emit.dialects import DIALECTS, Dialect
from kernwright.compiler.emit.indices import IndexPrinter
from kernwright.compiler.ir.attention import Attention
from kernwright.compiler.ir.index import Index
from kernwright.compiler.ir.scalar import Buffer
from kernwright.compiler.ir.steps import Step
from kernwright.compiler.passes.program import Program
from kernwright.dtypes import DType
from kernwright.machine import Target
from kernwright.problem.model import Problem

# Names that steps use for themselves. A user's parameter of the same name is renamed inside them.
RESERVED = frozenset(
    """
    LANES UNROLL TILE CHUNK KEPT THREADS ROWS COLUMNS DEPTH STAGES ITEMS VEC DIRECT WHOLE RESIDENT CLUSTER
    SIDE Index Floats Doubles Ints Longs Shorts Chars Bytes Uints Ushorts lanes parts copies status scratch
    stream block first_block warp
    """.split()  # noqa: SIM905
)
# Those of an attention step, whose slots and parameters are members of one structure.
_OF_SLOTS = frozenset(
    """
    Query Key SecondQuery SecondKey Value Result PartnerResult Head RowTerms KeyTerms Ending Live PRODUCTS
    EXPONENTIAL FLOOR HAS_RESULT HAS_TOTAL HAS_PARTNER HAS_MEMBERS HAS_FLOOR LAST_IS_LONGEST head_at
    query_vector key_vector second_query_vector second_key_vector value_vector result_vector visible_keys
    row_terms key_terms score_of literal_score_of store_row ending_of result_of partner_score_of
    partner_result_of partner_result_vector HAS_MOMENT gain work shape refusal
    """.split()  # noqa: SIM905
)
_SHOWN_LINES = 6


def element_type(dtype: DType) -> str:
    return f"kw::{dtype.name.lower()}" if dtype.is_narrow else dtype.c_name("cpu")


class Usage(Mapping[str, str]):
    """Gives the names that source uses for buffers, scalars and dims, and notes those that were `used`."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> str:
        self.used.add(self.names[name])
        return self.names[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Routine:
    """A step as source. `definition` ends with a host function whose parameters are `arguments`.

    These are the inner names of buffers, scalars and dims, or `scratch` and `stream`. The function returns
    a status if it `can_fail`. `scratch_bytes` is an expression of the dims.
    """

    name: str
    definition: str
    arguments: tuple[str, ...]
    can_fail: bool = False
    scratch_bytes: str | None = None
    includes: tuple[str, ...] = ()
    preludes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Context:
    program: Program
    target: Target
    # For a copy of the source that times its steps: where it writes the times.
    times_file: str = ""

    @property
    def problem(self) -> Problem:
        return self.program.problem

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.target.kind]

    @property
    def has_vectors(self) -> bool:
        return self.program.is_tuned and not self.dialect.is_gpu

    @cached_property
    def inner(self) -> dict[str, str]:
        """The name inside a step of each buffer, scalar and dim."""
        outer = [*self.problem.names, *(buffer.name for buffer in self.program.buffers)]
        has_slots = any(isinstance(step, Attention) for step in self.program.steps)
        reserved = RESERVED | _OF_SLOTS if has_slots else RESERVED
        names = Names([*reserved, *outer])
        own = {name: names.fresh(f"{name}_") if name in reserved else name for name in dict.fromkeys(outer)}
        return own | {name: names.fresh(name.lstrip("@")) for name in self.program.counters}

    def outer_names(self) -> Names:
        """Names for the entry points' own functions and variables."""
        return Names([*self.inner, *self.inner.values(), *(step.name for step in self.program.steps)])

    def names(self, step: Step) -> Names:
        """Names for a step's own variables."""
        outer = [*(b.name for b in step.buffers), *(s.name for s in self.problem.scalars), *self.problem.dims]
        return Names([*RESERVED, step.name, *(self.inner[name] for name in (*outer, *self.program.counters))])

    def device_name(self, step: Step, role: str = "kernel") -> str:
        return self.names(step).fresh(f"{step.name.removeprefix('run_')}_{role}")

    def size(self, size: Index) -> Code:
        return IndexPrinter(self.inner).code(size)

    def pointer(self, buffer: Buffer, is_const: bool) -> str:
        return f"{'const ' * is_const}{element_type(buffer.dtype)}*"

    def parameters(
        self, step: Step, used: Collection[str], dim_type: str = "int64_t", restrict: bool = False
    ) -> dict[str, str]:
        """The declaration of each buffer, scalar and dim that is `used`, by its inner name."""
        qualifier = " __restrict__" * restrict
        types = {b.name: self.pointer(b, b not in step.writes) + qualifier for b in step.buffers}
        types |= {scalar.name: element_type(scalar.exact_dtype) for scalar in self.problem.scalars}
        types |= dict.fromkeys([*self.problem.dims, *self.program.counters], dim_type)
        declared = {self.inner[name]: f"{type_} {self.inner[name]}" for name, type_ in types.items()}
        return {name: declaration for name, declaration in declared.items() if name in used}

    def host_function(
        self,
        step: Step,
        body: str,
        used: Collection[str],
        before: Sequence[str] = (),
        can_fail: bool = False,
        scratch_bytes: str | None = None,
    ) -> Routine:
        """A routine from its host function's body, and the definitions that come `before` it."""
        parameters = self.parameters(step, used)
        if "scratch" in used:
            parameters["scratch"] = "void* scratch"
        if self.dialect.is_gpu:
            parameters["stream"] = f"{self.dialect.runtime('Stream_t')} stream"
        code = Lines()
        for line in step.lines[:_SHOWN_LINES]:
            code.add(f"// {comment_text(str(line))}")
        for definition in before:
            code.add(definition, "")
        with code.block(
            f"static {'int' if can_fail else 'void'} {step.name}({', '.join(parameters.values())})"
        ):
            code.add(body)
        return Routine(step.name, str(code), tuple(parameters), can_fail, scratch_bytes)
