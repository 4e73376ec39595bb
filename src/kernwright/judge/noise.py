"""Run a reference as a sound kernel might: at its own dtypes, with each operator erring as much as it may.

An error's sign and size are a hash of the value that it falls on. So equal values stay equal, as they do in
a kernel, and a row errs alike whichever other rows run with it.
"""

from __future__ import annotations

import functools
import math
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from kernwright.judge import narrow, operators, rounding
from kernwright.judge.memory import chunk_elements, require_room
from kernwright.judge.modes import Call, Mode, tensors_in
from kernwright.judge.pieces import by_channels, by_results
from kernwright.judge.rounding import is_float, is_half
from kernwright.problem.options import Precision, allows_tf32
from kernwright.problem.running.backward_operators import BACKWARD

# Of a half's spacing, before the result is rounded too: a kernel may round there or not.
_HALF_NOISE = 0.8
_PLAIN_SAMPLES = 24
_NUDGE_PERIOD = 65521
# Added to an operand's bits before the last 13 are cut off, this rounds it to the nearest TF32.
_NEAREST = 0x1000
# Finite values in place of NaN and infinities. What comes out the same for both does not depend on them.
_STAND_INS = (1.3e18, -0.7e18)


def gain_of(sample: int) -> float:
    """Of the later samples, some take more, to reach a step, and some less, so as not to jump over a pole."""
    if sample < _PLAIN_SAMPLES:
        return 1.0
    return (2.0, 1.0, 2.0, 2 ** -(sample % 7 * 0.7 + 0.5))[sample % 4]


class Noise:
    def __init__(self, sample: int) -> None:
        draw = random.Random(sample)
        self._multiplier, self._offset = draw.getrandbits(63) | 1, draw.getrandbits(63)
        # Part of a kernel's error is bias, such as a rounded constant.
        self._bias = draw.uniform(-0.25, 0.25)
        self._gain = gain_of(sample)
        self.moved_halves = False
        self.overflowed: Tensor | bool = False

    def added(self, values: Tensor, error: Tensor, keys: Tensor | None = None) -> Tensor:
        """`values`, each moved by between half and all of its `error`."""
        return self._shifts(values, error, keys).nan_to_num_(0, 0, 0).add_(values)

    def _shifts(self, values: Tensor, error: Tensor, keys: Tensor | None) -> Tensor:
        keys = values if keys is None else keys
        bits, fraction = 8 * keys.element_size(), 52 if keys.dtype is torch.float64 else 23
        hashes = keys.view(torch.int64 if bits == 64 else torch.int32) * (self._multiplier >> 64 - bits | 1)
        hashes += self._offset >> 64 - bits
        # The hash's sign and fraction, with the exponent of one half.
        hashes &= -(1 << bits - 1) + (1 << fraction) - 1
        hashes |= (1 << bits - 2) - (2 << fraction)
        shares = hashes.view(keys.dtype).add_(values.sign(), alpha=self._bias)
        return shares.mul_(error if self._gain == 1 else error * self._gain)

    def rounded(
        self, values: Tensor, error: Tensor | None, dtype: torch.dtype, keys: Tensor | None = None
    ) -> Tensor:
        """`values` are at least fp32. Only the error of a half's arithmetic can make it overflow."""
        arithmetic = error if is_half(dtype) else None
        if is_half(dtype):
            values = values.float()
            own = rounding.last_place(values, dtype).mul_(_HALF_NOISE)
            own = torch.minimum(own, values.abs()).mul_(rounding.is_rounded(values, dtype))
            self.moved_halves = self.moved_halves or bool(own.any())
            error = own if error is None else own.add_(error)
        if error is None or not values.numel():
            return values.to(dtype)
        moved, largest = self.added(values, error, keys), torch.finfo(dtype).max
        # Where processes share a GPU, waiting for it takes longer than the steps below.
        looks = moved.is_cpu or moved.numel() > chunk_elements(moved.device) // 16
        if looks and float(torch.stack(moved.aminmax()).abs().max()) <= largest:
            return moved.to(dtype)
        plain = (values if arithmetic is None else self.added(values, arithmetic, keys)).to(dtype)
        self.overflowed = (plain.isinf() & values.isfinite()).any() | self.overflowed
        return torch.where(plain.isinf(), plain, moved.clamp_(-largest, largest).to(dtype))


class Disturbed(Mode):
    """One sample of what a sound kernel may give.

    A NaN or an infinity under a mask or a zero weight is skipped, unless the run `spreads` them as far as
    any formula does. `operand_types` has the half to which a product's operands may round, by its number.
    Unless it `expects_nans`, a GPU is asked for them only at the end, and a run that `missed_nans` is void.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        sample: int,
        operand_types: Mapping[int, torch.dtype],
        precision: Precision,
        spreads: bool = False,
        expects_nans: bool = True,
    ) -> None:
        super().__init__()
        self._inputs = {tensor.untyped_storage() for tensor in tensors_in(given)}
        self._sample, self._noise = sample, Noise(sample)
        self._operand_types, self._precision, self._spreads = operand_types, precision, spreads
        self._products, self._expects_nans = 0, expects_nans
        self._unseen: list[Tensor] = []
        self._decomposing: list[Any] = []
        self._is_quiet = self._had_plain_cast = False
        # Whether a kernel has any choice, whether one can make a jump, and whether an infinity was met.
        self.had_choice = self.had_steps = self.met_infinity = False

    @property
    def overflowed(self) -> bool:
        return bool(self._noise.overflowed)

    @property
    def missed_nans(self) -> bool:
        return bool(self._unseen) and bool(torch.stack(self._unseen).isnan().any())

    def dispatch(self, call: Call) -> Any:
        returned = self._run(call)
        if call.name in operators.UNSETTLED_AT_NAN and _has_nan(operand := tensors_in(call.args)[-1]):
            self.had_choice = True
            other = call.args[0] * (call.argument("scale") if call.name == "elu_backward" else 1)
            returned.copy_(torch.where(operand.isnan(), other, returned))
        if not self.had_steps and call.func.namespace != "prims":
            self.had_steps = operators.has_steps(call.name, call.args, call.kwargs, tensors_in(returned))
        return returned

    def _run(self, call: Call) -> Any:
        name, func = call.name, call.func
        if func.namespace == "prims":
            with self:
                return func.impl_aten(*call.args, **call.kwargs)
        if call.only_views or self._is_quiet:
            return call.run()
        call = _within_integer_range(call)
        operators.require_defined(name, call.args, call.kwargs)
        if name in operators.SORTS and not call.written:
            return self._sorted(call)
        if name == "_to_copy" and self._noise.moved_halves and call.args[0].dtype is torch.float32:
            # Errors of a half's size came before, so either neighbour may come out.
            result = call.run()
            is_rounding = is_half(result.dtype) and result.device == call.args[0].device
            return (
                result.copy_(self._noise.rounded(call.args[0], None, result.dtype)) if is_rounding else result
            )
        if operators.only_moves(name, call.args, call.kwargs):
            source, dtype = operators.cast_of(name, call.args, call.kwargs)
            if source is not None and dtype is not None and source.dtype is torch.float32:
                self._had_plain_cast |= is_half(dtype)
            return call.run()
        if call.written and (functional := call.functional()):
            with self:
                results = tensors_in(functional())
            for target, result in zip(call.written, results, strict=False):
                (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
            return call.written[0] if len(call.written) == 1 else tuple(call.written)
        before = call.with_copies()
        returned = call.run()
        results = [*tensors_in(returned), *(call.args[at] for at in call.updated)]
        if any(result.numel() and _is_inexact(result) for result in results):
            self.had_choice = True
            require_room(4 * sum(result.nbytes for result in results), results[0].device)
            self._disturb(before, results)
        return returned

    def _disturb(self, call: Call, results: Sequence[Tensor]) -> None:
        """Overwrites PyTorch's results."""
        name, first = call.name, results[0]
        operands = tensors_in(call.args)
        if self._spreads:
            self.met_infinity |= any(_has_infinity(operand) for operand in operands)
        is_real = first.is_floating_point() and not any(operand.is_complex() for operand in operands)
        may_decompose = (
            call.func in decomposition_table or name in BACKWARD
        ) and call.func not in self._decomposing
        rule: Callable[[Call, Tensor], None]
        if is_real and name in operators.RAMPS:
            error = first.abs().max() * (2 * rounding.epsilon(first.dtype)) * (first.frac() != 0)
            first.copy_(self._noise.rounded(_at_least_fp32(first), error, first.dtype))
            return
        if is_real and name in operators.VARIANCES:
            self._variance(call, results)
            return
        if is_real and name in operators.SUMS and any(map(is_float, call.args)):
            rule = self._sum
        elif is_real and name in operators.FUNCTIONS:
            rule = self._function
        elif is_real and may_decompose:
            is_plain = name in operators.BATCH_NORMS and len(call.args) == 8 and self._is_plain(operands)
            for part, parts in by_channels(call, results):
                (self._batch_norm if is_plain else self._decomposed)(part, parts)
            return
        elif is_real and torch.Tag.pointwise in call.func.tags and len(results) == 1:
            rule = self._function
        else:
            self._unknown(call, results)
            return
        for part, result in by_results(call, first):
            rule(part, result)
        if name in operators.SUMS or name in ("mul", "add", "sub"):
            if self._spreads:
                _spread(call, first)
            else:
                self._skip(call, first, rule)
        self._products += name in operators.PRODUCTS and not self._decomposing

    def _function(self, call: Call, result: Tensor) -> None:
        dtype = result.dtype
        wide = torch.float32 if is_half(dtype) else torch.float64
        is_given = all(operand.untyped_storage() in self._inputs for operand in tensors_in(call.args))
        keeps_masks = any(map(is_float, call.args))

        def widened(value: Any) -> Any:
            stays = not isinstance(value, Tensor) or (value.dtype is torch.bool and keeps_masks)
            return value if stays else value.to(wide)

        def computed(args: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
            given = [widened(value) for value in args]
            exact = call.func(*given, **call.kwargs).to(wide)
            operand = tensors_in(given)[0].to(exact.device, wide)
            return exact, operand, rounding.is_inexact(call.name, operand, exact, dtype, is_given)

        # Where nearly all of a large result is inexact, it is not worth computing again to see where.
        is_plain = dtype is torch.float32 and result.numel() > chunk_elements(result.device) // 8
        if is_plain:
            exact, _, is_inexact = computed(_parts(result, call.args, rounding.sampled))
            is_plain = 10 * int(is_inexact.sum()) > 9 * len(exact)
        for part, args in _slices(result, call.args):
            if is_plain:
                operand = tensors_in(args)[0].to(part.device, dtype)
                error = rounding.of_function(call.name, operand, part, dtype)
                part.copy_(self._noise.rounded(part, error, dtype, part.add(operand, alpha=0.6)))
            else:
                exact, operand, is_inexact = computed(args)
                error = rounding.of_function(call.name, operand, exact, dtype).mul_(is_inexact)
                if (
                    is_half(dtype) and call.kwargs.get("alpha", 1) != 1
                ):  # PyTorch may round it, and its product
                    error.add_(exact.abs() + operand.abs(), alpha=torch.finfo(dtype).eps / 2)
                part.copy_(self._noise.rounded(exact, error, dtype))
            if call.name in operators.RANGES:
                part.clamp_(*operators.RANGES[call.name])

    def _sum(self, call: Call, result: Tensor) -> None:
        dtype, terms = result.dtype, rounding.Sum(call.name, call.args, call.kwargs, result)
        values = call.widened(torch.float32).run() if is_half(dtype) else result
        operand_epsilon = 0.0
        if call.name in operators.PRODUCTS:
            coarse = None if self._decomposing else self._operand_types.get(self._products)
            if self.in_fp8_product or (coarse and narrow.is_fp8(coarse)):
                operand_epsilon = narrow.FP8_SUM_EPSILON
            elif call.args[0].dtype is torch.float32:
                operand_epsilon = float(torch.finfo(coarse).eps) if coarse else 0.0
                if allows_tf32(self._precision, call.name in operators.CONVOLUTIONS):
                    if not coarse and (carries := _tf32_carries(self._sample, self._products)):
                        short = call
                        for at, carry in zip(operators.factors(call.name, call.args), carries, strict=False):
                            short = short.replacing([at], functools.partial(_as_tf32, carry=carry))
                        values = short.run()
                    else:
                        operand_epsilon = max(operand_epsilon, rounding.TF32_EPSILON)
            elif coarse and self._had_plain_cast:
                # A kernel may round the operand at another scale, as flash attention does before it divides.
                # A cast that was disturbed has had that error already.
                operand_epsilon = float(torch.finfo(coarse).eps)
        parts = terms.parts(lambda args, kwargs: call.func(*args, **kwargs), values)
        for part, (value, squares, lengths, bias) in _slices(result, (values, *parts)):
            error = terms.error(value, squares, lengths, bias, operand_epsilon)
            part.copy_(self._noise.rounded(value, error, dtype, squares.abs().sqrt_().add_(value, alpha=0.6)))

    def _variance(self, call: Call, results: Sequence[Tensor]) -> None:
        dtype, wide = results[0].dtype, call.widened(torch.float32)
        variance, mean = (each.double() for each in torch.ops.aten.var_mean(*wide.args, **wide.kwargs))
        length = call.args[0].numel() // variance.numel()
        of_variance, of_mean = rounding.of_variance(variance, mean, dtype, length)
        variance = self._noise.added(variance, of_variance).clamp_(min=0)
        if call.name.startswith("std"):
            # PyTorch's own deviation stands where the variance is beyond the type's range.
            is_lost = variance.isinf() | (variance < torch.finfo(wide.args[0].dtype).smallest_normal)
            variance = torch.where(is_lost & (results[0] != 0), results[0], variance.sqrt())
        results[0].copy_(self._noise.rounded(variance, None, dtype))
        if len(results) > 1:
            results[1].copy_(self._noise.rounded(mean, of_mean, dtype))
        if self._spreads:
            for result in results:
                result.masked_fill_(~mean.isfinite(), math.nan)

    def _is_plain(self, operands: Sequence[Tensor]) -> bool:
        return not (self._spreads or self._expects_nans) and {t.dtype for t in operands} == {torch.float32}

    def _batch_norm(self, call: Call, results: Sequence[Tensor]) -> None:
        """Errs as its decomposition does, in a tenth of the calls. A network has hundreds."""
        image, weight, bias, mean, variance, is_training, momentum, epsilon = call.args
        noise, eps, length = self._noise, rounding.epsilon(image.dtype), image.numel() // image.shape[1]
        if is_training:
            exact = torch.var_mean(image, [0, *range(2, image.dim())], correction=0)
            errors = rounding.of_variance(exact[0], exact[1], image.dtype, length)
            variance, mean = noise.added(exact[0], errors[0]).clamp_(min=0), noise.added(exact[1], errors[1])
            terms = {3: mean * momentum, 4: variance * (momentum * length / max(length - 1, 1))}
            for at, running in zip(call.updated, results[len(results) - len(call.updated) :], strict=True):
                moved = terms[at].add(call.args[at], alpha=1 - momentum)
                running.copy_(noise.added(moved, torch.maximum(moved.abs(), terms[at].abs()) * (2.5 * eps)))
        scale = (variance + epsilon).rsqrt_()
        scale = noise.added(scale, scale * (4 * eps))
        if is_training:  # for the backward pass
            results[1].copy_(mean)
            results[2].copy_(scale)
        shifts = (mean, scale if weight is None else scale * weight, scale * 0 if bias is None else bias)
        by_channel = [each.view(-1, *[1] * (image.dim() - 2)) for each in shifts]
        for part, (values, mean, scale, bias) in _slices(results[0], (image, *by_channel)):
            centred = (values - mean).mul_(scale)
            moved = centred + bias
            # The larger of what the difference and the sum may each add.
            error = torch.maximum((values * scale).abs_(), moved.abs()).add_(centred.abs_()).mul_(1.5 * eps)
            part.copy_(noise.added(moved, error))
        # A NaN or an infinity calls for the decomposition, which knows where those may go.
        self._unseen.append(torch.stack(results[0].aminmax()).mul_(0).sum())

    def _decomposed(self, call: Call, results: Sequence[Tensor]) -> None:
        """The decomposition shows how far the operator errs. What it computes is PyTorch's to say."""
        runs = []
        self._decomposing.append(call.func)
        try:
            for self._is_quiet in (False,) if call.name in operators.DEFINITIONS else (False, True):
                given = call.with_copies()
                if self._is_quiet or call.name in operators.DEFINITIONS:  # others may round halves inside
                    given = given.widened(torch.float32)
                with self:
                    returned = (BACKWARD.get(call.name) or decomposition_table[call.func])(
                        *given.args, **given.kwargs
                    )
                runs.append([*tensors_in(returned), *(given.args[at] for at in call.updated)])
        finally:
            self._is_quiet = False
            self._decomposing.pop()
        # Some return more than the operator, in the middle; running statistics are last in both.
        count, updated = len(results) - len(call.updated), len(call.updated)
        for at in (*range(min(count, len(runs[0]) - updated)), *range(-updated, 0)):
            result, noisy = results[at], runs[0][at]
            if not result.is_floating_point() or result.shape != noisy.shape:
                continue
            if len(runs) > 1:
                plain = result
                if is_half(result.dtype) and not updated:
                    plain = tensors_in(call.widened(torch.float32).run())[at]
                quiet = runs[1][at]
                if self._spreads:
                    stands = ~noisy.isfinite()
                else:  # where a NaN was skipped, or the errors led out of range
                    stands = torch.where(quiet.isnan(), plain.isnan(), quiet.isfinite() & ~noisy.isfinite())
                noisy = torch.where(stands, noisy, plain + (noisy - quiet).nan_to_num_(0, 0, 0))
            result.copy_(self._noise.rounded(noisy, None, result.dtype))

    def _unknown(self, call: Call, results: Sequence[Tensor]) -> None:
        """A rounded result is the exact result of slightly different operands."""
        self.had_steps = True
        operands = [operand for operand in tensors_in(call.args) if _is_inexact(operand)]
        least = min(result.numel() for result in results if result.numel())
        length = max((max(each.numel() // least, *each.shape, 1) for each in operands), default=1)
        shake = functools.partial(shaken, noise=self._noise, length=length)
        given = call.with_copies().mapped(shake)
        moved = [*tensors_in(given.run()), *(given.args[at] for at in call.updated)]
        for result, other in zip(results, moved, strict=True):
            if _is_inexact(result) and result.shape == other.shape:
                result.copy_(shake(other, scale=float(call.name in operators.RECURRENT_LAYERS)))

        def again(call: Call, result: Tensor) -> None:
            result.copy_(shake(call.mapped(shake).run()))

        if len(results) == 1 and results[0].is_floating_point() and not call.written:
            if not self._spreads:
                self._skip(call, results[0], again)
            elif any(operand.isinf().any() for operand in operands):
                results[0].masked_fill_(results[0].isinf(), math.nan)

    def _sorted(self, call: Call) -> Any:
        """Unless the sort is stable, ties come in any order: first to last, last to first, or shuffled."""
        values, axis = call.args[0], operators.selection_axis(call.func, call.args, call.kwargs)
        if axis is None or call.kwargs.get("stable") or not values.numel():
            return call.run()
        self.had_choice = True
        order = torch.arange(values.shape[axis])
        if self._sample > 1:
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(self._sample))
        order = (order.flip(0) if self._sample == 1 else order).to(values.device)
        shuffled, results = values.index_select(axis, order), call.run()
        if call.name in ("sort", "topk"):
            descends = call.argument("largest" if call.name == "topk" else "descending")
            found = shuffled.sort(dim=axis, descending=descends, stable=True)
            found = [each.narrow(axis, 0, results[0].shape[axis]) for each in found]
        else:
            found = call.func(shuffled, *call.args[1:], **call.kwargs)
        results[0].copy_(found[0])
        results[1].copy_(order[found[1]])
        return results

    def _skip(self, call: Call, result: Tensor, rule: Callable[[Call, Tensor], Any]) -> None:
        """Replaces each NaN that comes of an operand which has no say in that element."""
        if not self._expects_nans and not result.is_cpu and result.numel():
            self._unseen.append(result.max())
            return
        if not _has_nan(result):
            return
        special = [at for at, value in enumerate(call.args) if is_float(value) and not _is_finite(value)]
        wide = call.widened(torch.float32)
        for chosen in [*([at] for at in special), *([special] if len(special) > 1 else [])]:
            probes = [wide.replacing(chosen, _finite(stand_in)).run() for stand_in in _STAND_INS]
            is_skipped = result.isnan() & (probes[0] == probes[1]) & (probes[0] != math.inf)
            if is_skipped.any():
                again = call.replacing(chosen, _finite(0.0))
                rule(again, without := again.run())
                result.copy_(torch.where(is_skipped, without, result))
        if call.name in operators.SUMS and special and not any(_has_nan(call.args[at]) for at in special):
            # Infinities of both signs, grouped otherwise, may not meet.
            result.nan_to_num_((math.nan, math.inf, -math.inf)[self._sample % 3], math.inf, -math.inf)


def _within_integer_range(call: Call) -> Call:
    """The oracle's values fit the integer that they are cast to, and one that errs need not spoil the run."""
    source, dtype = operators.cast_of(call.name, call.args, call.kwargs)
    if (
        not is_float(source)
        or dtype is None
        or dtype.is_floating_point
        or dtype.is_complex
        or dtype is torch.bool
    ):
        return call
    limits = torch.iinfo(dtype)
    low, high = limits.min, min(limits.max, 2**62)
    return call.replacing([int(call.name == "copy")], lambda v: v.double().nan_to_num(0).clamp(low, high))


def _spread(call: Call, result: Tensor) -> None:
    """In a sum, an infinity may meet another. A convolution's padding and filter may be multiplied."""
    if call.name not in operators.SUMS or all(map(_is_finite, filter(is_float, call.args))):
        return
    result.masked_fill_(result.isinf(), math.nan)
    if call.name in operators.CONVOLUTIONS:
        result.masked_fill_(_reached_in_convolution(call, result), math.nan)


def shaken(value: Any, noise: Noise, length: int, scale: float = 0.0) -> Any:
    """A tensor with the error of a sum of `length` terms in each element, and in `scale`."""
    if not isinstance(value, Tensor) or not _is_inexact(value):
        return value
    if value.is_complex():
        return torch.view_as_complex(shaken(torch.view_as_real(value.resolve_conj()), noise, length))
    wide = _at_least_fp32(value)
    size = wide.abs() + scale
    error = size * rounding.loop_error(value.dtype, length)
    if is_half(value.dtype):
        error += rounding.last_place(size, value.dtype) * (size != 0)
    return noise.rounded(wide, error, value.dtype)


def nudged(tensor: Tensor, sample: int, units: int = 2) -> Tensor:
    """Each element is moved by so many eps. Short binary fractions stay, since they may be exact."""
    if tensor.dtype not in (torch.float32, torch.float64) or not tensor.numel():
        return tensor
    moves = (rounding.sampled(tensor) * 256).frac().any()
    signs = _signs(sample, tensor.device)[: tensor.numel()] * moves
    factors = 1 + signs.to(tensor.dtype) * (units * torch.finfo(tensor.dtype).eps)
    repeated = factors.repeat(-(-tensor.numel() // len(factors)))
    return repeated[: tensor.numel()].view(tensor.shape).mul_(tensor)


@functools.lru_cache(2)
def _signs(sample: int, device: torch.device) -> Tensor:
    return (torch.randint(2, [_NUDGE_PERIOD], generator=torch.Generator().manual_seed(sample)) * 2 - 1).to(
        device
    )


def _reached_in_convolution(call: Call, result: Tensor) -> Tensor:
    """Whole channels for a special weight, and a filter's width around the outputs of a special input."""
    image, weight = call.args[:2]

    def reached(image: Tensor, weight: Tensor) -> Tensor:
        return call.func(image.float(), weight.float(), None, *call.args[3:]) > 0.5  # type: ignore[no-any-return]

    channels = reached(torch.ones_like(image[:1]), ~weight.isfinite())
    places = reached(~image.isfinite(), torch.ones_like(weight)).any(1, keepdim=True).float()
    margins = [size * dilation for size, dilation in zip(weight.shape[2:], _each(call.args[5]), strict=False)]
    for axis, margin in enumerate(margins, 2):
        padded = torch.nn.functional.pad(places.movedim(axis, -1), (margin, margin))
        places = padded.unfold(-1, 2 * margin + 1, 1).amax(-1).movedim(-1, axis)
    return (places > 0) | channels.any(tuple(range(2, result.dim())), keepdim=True)


def _each(sizes: Sequence[int]) -> list[int]:
    return list(sizes) * (3 if len(sizes) == 1 else 1)


def _slices(result: Tensor, args: Sequence[Any]) -> Iterator[tuple[Tensor, Sequence[Any]]]:
    """Parts of an elementwise result, each with its parts of the operands."""
    step = chunk_elements(result.device) // 4
    if result.numel() <= step:
        yield result, args
        return
    axis = next(axis for axis, size in enumerate(result.shape) if size > 1)
    count = max(step * result.shape[axis] // result.numel(), 1)
    for start in range(0, result.shape[axis], count):
        index = (*[slice(None)] * axis, slice(start, start + count))
        yield from _slices(result[index], _parts(result, args, operator.itemgetter(index)))


def _parts(result: Tensor, args: Sequence[Any], take: Callable[[Tensor], Tensor]) -> list[Any]:
    return [take(v.expand(result.shape)) if isinstance(v, Tensor) and v.dim() else v for v in args]


def _tf32_carries(sample: int, product: int) -> Sequence[int]:
    """Some samples take each operand in TF32 itself, rounded or cut off: all products alike, or by chance.

    Unlike noise, a weight's error is then the same in all rows, and stays in their mean.
    """
    ways = ((_NEAREST, _NEAREST), (0, 0), (0, _NEAREST), (_NEAREST, 0))
    if sample < 4 or (sample >= 8 and sample % 3):
        return ()
    return ways[sample - 4] if sample < 8 else random.Random(sample << 32 | product).choice(ways)


def _as_tf32(values: Tensor, carry: int) -> Tensor:
    short = ((values.view(torch.int32) + carry) & ~0x1FFF).view(torch.float32)
    return torch.where(values.isfinite() & short.isfinite(), short, values)


def _finite(stand_in: float) -> Callable[[Tensor], Tensor]:
    return lambda values: values.nan_to_num(stand_in, stand_in, stand_in)


def _at_least_fp32(values: Tensor) -> Tensor:
    return values.float() if is_half(values.dtype) else values


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _has_nan(values: Tensor) -> bool:
    return bool(values.numel() and values.max().isnan())


def _has_infinity(values: Tensor) -> bool:
    return is_float(values) and not _is_finite(values) and bool(values.isinf().any())


def _is_finite(values: Tensor) -> bool:
    return not values.numel() or all(math.isfinite(extreme) for extreme in values.aminmax())
