"""Which experts each token goes to: drawn from a distribution, or as a file recorded it."""

from __future__ import annotations

import functools
import io
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernwright.errors import BadInput
from kernwright.files import parse_json, read_bytes, read_json, read_text
from kernwright.moe.workflow.records import ModelGeometry, Workload
from kernwright.problem.options import did_you_mean

Choices = NDArray[np.int64]  # [tokens, top_k]; the number of experts stands for "none of them"

_DISTRIBUTIONS = ("uniform", "skewed", "balanced")
_INDEX_KEYS = ("top_k_index", "topk_ids", "topk_idx", "selected_experts")
_MOST_FILE_BYTES = 1 << 28
_DRAWS_AT_ONCE = 1 << 22
_FILE_FORM = "It must hold expert indices, one row of top-k for each token, as .json, .csv, .npy or .pt."


def canonical(text: str) -> str:
    """A distribution's name, or an absolute path, so that a profile finds its file from anywhere."""
    name, colon, exponent = text.strip().lower().partition(":")
    if name == "skewed" and colon:
        return f"skewed:{_exponent(exponent):g}"
    if name in _DISTRIBUTIONS and not colon:
        return name
    if not Path(text).exists():
        raise BadInput(
            f"--routing is {text!r}, and there is no such file.{did_you_mean(text, _DISTRIBUTIONS)}",
            "Use uniform, skewed, skewed:EXPONENT, balanced, or a file of expert indices.",
        )
    return str(Path(text).absolute())


def is_recorded(source: str) -> bool:
    return source.partition(":")[0] not in _DISTRIBUTIONS


def recorded_tokens(source: str, geometry: ModelGeometry) -> int | None:
    return len(_recorded(Path(source), geometry)) if is_recorded(source) else None


def choices(workload: Workload) -> Choices:
    """A recording is cut or repeated to the workload's tokens."""
    geometry, shape = workload.geometry, (workload.tokens, workload.geometry.top_k)
    name, _, exponent = workload.routing.partition(":")
    if is_recorded(workload.routing):
        return np.resize(_recorded(Path(workload.routing), geometry), shape)
    if name == "balanced":
        return np.resize(np.arange(geometry.experts), shape)
    generator = np.random.default_rng(workload.seed)
    skew = _exponent(exponent or "1") if name == "skewed" else 0.0
    liking = -skew * np.log1p(generator.permutation(geometry.experts))
    step = max(_DRAWS_AT_ONCE // geometry.experts, 1)
    counts = (min(step, workload.tokens - start) for start in range(0, workload.tokens, step))
    return np.concatenate([_draw(generator, liking, count, geometry) for count in counts])


def on_busiest_rank(chosen: Choices, geometry: ModelGeometry) -> tuple[int, Choices]:
    """The rank that the others wait for, and the choices in its numbering: `local_experts` is elsewhere."""
    local = geometry.local_experts
    rank = int(np.bincount(chosen[chosen < geometry.experts] // local, minlength=1).argmax())
    is_here = (chosen // local == rank) & (chosen < geometry.experts)
    return rank, np.where(is_here, chosen % local, local)


def evened(chosen: Choices, geometry: ModelGeometry) -> Choices:
    """The same rows on the busiest rank, and the same active experts, each with an equal share."""
    is_here, even = on_busiest_rank(chosen, geometry)[1] < geometry.local_experts, chosen.copy()
    even[is_here] = np.resize(np.unique(chosen[is_here]), int(is_here.sum()))
    return even


def _draw(
    generator: np.random.Generator, liking: NDArray[Any], tokens: int, geometry: ModelGeometry
) -> Choices:
    # The largest of logits with Gumbel noise are a sample without replacement.
    scores = liking + generator.gumbel(size=(tokens, geometry.experts))
    router = geometry.router
    if router.top_groups < router.groups:
        groups = scores.reshape(tokens, router.groups, -1)
        losers = np.argsort(groups.max(axis=2), axis=1)[:, : -router.top_groups]
        groups[np.arange(tokens)[:, None], losers] = -np.inf
    return np.argpartition(-scores, geometry.top_k - 1, axis=1)[:, : geometry.top_k].astype(np.int64)


def _exponent(text: str) -> float:
    try:
        exponent = float(text)
    except ValueError:
        exponent = math.nan
    if not 0 <= exponent <= 100:
        raise BadInput(f"The skew is {text!r}.", "Give Zipf's exponent from 0 to 100, as in skewed:1.2.")
    return exponent


def _recorded(path: Path, geometry: ModelGeometry) -> Choices:
    stamp = path.stat() if path.exists() else None
    values = _numbers(path, stamp and (stamp.st_mtime_ns, stamp.st_size))
    if values.ndim == 1 and geometry.top_k == 1:
        values = values[:, None]
    if not values.size or values.ndim < 2 or values.shape[-1] != geometry.top_k:
        raise BadInput(f"{path} has shape {list(values.shape)}, and top-k is {geometry.top_k}.", _FILE_FORM)
    if sum(size > 1 for size in values.shape[:-1]) > 1:
        raise BadInput(
            f"{path} has shape {list(values.shape)}, whose first axes may be layers or a batch.",
            "Save the tokens of one layer, as [tokens, top-k].",
        )
    rows = values.reshape(-1, geometry.top_k)
    is_wrong = ~((rows >= -1) & (rows <= geometry.experts) & (rows == np.floor(rows)))
    if is_wrong.any():
        raise BadInput(
            f"In {path}, token {is_wrong.any(axis=1).argmax()} goes to expert {rows[is_wrong][0]:g}.",
            f"Experts are numbered 0 to {geometry.experts - 1}; -1 and {geometry.experts} mean none.",
        )
    chosen = np.where(rows < 0, geometry.experts, rows).astype(np.int64)
    if (chosen == geometry.experts).all():
        raise BadInput(f"In {path}, no token goes to any expert.", _FILE_FORM)
    return chosen


@functools.lru_cache(maxsize=1)
def _numbers(path: Path, stamp: object) -> NDArray[np.float64]:
    try:
        value = _content(path)
        if isinstance(value, dict):
            value = next(
                value[key] for key in (*_INDEX_KEYS, *(value if len(value) == 1 else ())) if key in value
            )
        return np.asarray(value, dtype=np.float64)
    except BadInput:
        raise
    except Exception:  # Each reader has errors of its own for a file that is not its kind.
        raise BadInput(f"{path} is no table of numbers.", _FILE_FORM) from None


def _content(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.load(io.BytesIO(read_bytes(path, _MOST_FILE_BYTES)), allow_pickle=False)
    if suffix in (".pt", ".pth"):
        import torch

        data = io.BytesIO(read_bytes(path, _MOST_FILE_BYTES))
        return torch.load(data, map_location="cpu", weights_only=True)
    if suffix == ".json":
        return read_json(path, _MOST_FILE_BYTES)
    text = read_text(path, _MOST_FILE_BYTES).strip()
    if text.startswith(("[", "{")):
        return parse_json(text, str(path))
    lines = [line for line in text.split("\n") if line.strip() and not line.startswith("#")]
    rows = [re.findall(r"[^,;\s\"]+", line) for line in lines]
    if lines and re.match(r'("")?[,;]', lines[0]):  # pandas' heading, and its index in the first column.
        return [row[1:] for row in rows[1:]]
    if suffix == ".csv" and rows and rows[0] == [str(n) for n in range(len(rows[0]))]:
        raise BadInput(
            f"The first line of {path} may be a token, or the numbers that pandas gives its columns.",
            "Make the first line a heading in words, such as first,second.",
        )
    return rows[1:] if rows and not any(map(_is_number, rows[0])) else rows


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
