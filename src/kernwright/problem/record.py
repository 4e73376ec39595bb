"""A problem as JSON: everything but its reference and its example values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kernwright.dtypes import DType
from kernwright.errors import BadInput, from_newer_release
from kernwright.problem.domains import describe_domains, with_domains
from kernwright.problem.expressions import parse_condition, parse_size, to_python
from kernwright.problem.model import Constraint, Problem, Scalar, Tensor

if TYPE_CHECKING:
    import torch

FORMAT = 1


def problem_to_json(problem: Problem) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "name": problem.name,
        "tensors": [_tensor_to_json(tensor) for tensor in problem.tensors],
        "scalars": [
            {"name": s.name, "dtype": s.dtype.value, "value": s.value, "pinned": s.pinned}
            | ({"needs_double": True} if s.needs_double else {})
            for s in problem.scalars
        ],
        "dim_sets": [dict(dims) for dims in problem.dim_sets],
        "constraints": [
            {"condition": to_python(c.condition), "reason": c.reason} for c in problem.constraints
        ],
        "assumptions": list(problem.assumptions),
        "value_errors": list(problem.value_errors),
        "precision": problem.precision,
        "atol": problem.atol,
        "rtol": problem.rtol,
        **{key: True for key in ("is_opaque", "allows_rounding") if getattr(problem, key)},
        **{
            key: list(names)
            for key in ("may_be_zero", "may_be_negative", "order")
            if (names := getattr(problem, key))
        },
        **({"domains": describe_domains(problem)} if problem.domains else {}),
    }


def _tensor_to_json(tensor: Tensor) -> dict[str, Any]:
    optional = {
        "returned": tensor.returned,
        "is_state": tensor.is_state,
        "is_complex": tensor.is_complex,
        "is_seed": tensor.is_seed,
        "index_bound": tensor.index_bound is not None and to_python(tensor.index_bound),
        "length_bound": tensor.length_bound is not None and to_python(tensor.length_bound),
    }
    shape = None if tensor.shape is None else [to_python(size) for size in tensor.shape]
    required = {"name": tensor.name, "dtype": tensor.dtype.value, "shape": shape, "access": tensor.access}
    return required | {key: value for key, value in optional.items() if value}


def problem_from_json(
    document: Any,
    origin: str,
    reference: Callable[[Mapping[str, Any]], tuple[torch.Tensor, ...]] | None = None,
) -> Problem:
    """Without `reference`, the problem describes a kernel's parameters but cannot check it."""

    def absent(arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        raise BadInput(f"{origin} holds no reference.", "Pass the case's ref.py.")

    try:
        if document["format"] > FORMAT:
            raise from_newer_release(origin)
        problem = Problem(
            name=document["name"],
            tensors=tuple(_tensor_from_json(tensor, origin) for tensor in document["tensors"]),
            scalars=tuple(
                Scalar(
                    s["name"],
                    DType(s["dtype"]),
                    float(s["value"]),
                    s.get("pinned", False),
                    "needs_double" in s,
                )
                for s in document["scalars"]
            ),
            dim_sets=tuple({name: int(size) for name, size in dims.items()} for dims in document["dim_sets"]),
            reference=reference or absent,
            constraints=tuple(
                Constraint(parse_condition(c["condition"], origin), c["reason"])
                for c in document["constraints"]
            ),
            assumptions=tuple(document["assumptions"]),
            value_errors=tuple(document.get("value_errors", ())),
            may_be_zero=tuple(document.get("may_be_zero", ())),
            may_be_negative=tuple(document.get("may_be_negative", ())),
            order=tuple(document.get("order", ())),
            allows_rounding=document.get("allows_rounding", False),
            precision=document["precision"],
            atol=document["atol"],
            rtol=document["rtol"],
            is_opaque=document.get("is_opaque", False),
        )
        return with_domains(problem, document.get("domains", ()), origin)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"The description of the problem in {origin} is damaged ({type(error).__name__}: {error})."
        raise BadInput(cause, "Generate the case again.") from None


def _tensor_from_json(document: Mapping[str, Any], origin: str) -> Tensor:
    shape, bound, length = document["shape"], document.get("index_bound"), document.get("length_bound")
    return Tensor(
        name=document["name"],
        dtype=DType(document["dtype"]),
        shape=None if shape is None else tuple(parse_size(size, origin) for size in shape),
        access=document["access"],
        returned=document.get("returned", False),
        index_bound=None if bound is None else parse_size(bound, origin),
        is_state=document.get("is_state", False),
        is_complex=document.get("is_complex", False),
        is_seed=document.get("is_seed", False),
        length_bound=None if length is None else parse_size(length, origin),
    )
