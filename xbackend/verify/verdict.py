"""Holding one trace to another, and naming the layer where they part."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from xbackend.errors import InputError
from xbackend.spec.registry import family_with
from xbackend.verify.trace import Layer, Rounding, Subject, Trace

_LISTED = 8
#: Two runs round independently, and each figure is one draw, so a run may be this much further off than the stock one.
_ROUNDING_FACTOR = 4
#: Where rounding alone moves the whole gradient by more than this, a real fault could hide in it.
_MOST_ROUNDING = 0.1
#: Per digest of a subject: what a difference in it means.
_DIGESTS = {
    "data": "the samples differ",
    "weights": "the starting weights differ",
    "fingerprints.data": "the data's files differ",
    "fingerprints.weights": "the starting weights differ",
    "fingerprints.adapter": "the starting adapters differ",
}
#: Keys of a model in format 1 that its identity now has within `rope_parameters`.
_RESPELLED_KEYS = ("rope_theta", "rope_scaling")


@dataclass(frozen=True)
class Tolerances:
    loss: float
    grad_norm: float
    #: After the first update, when the weights are no longer equal.
    later_grad_norm: float
    #: A gradient may be off by this much of its own norm, plus `of_whole` of the whole gradient's.
    gradient: float
    of_whole: float
    #: How far the weights' movement may be off, as a share of itself. An optimizer that does nothing is off by 1.
    movement: float


def _roundings(epsilon: float) -> Tolerances:
    # Adam's first step is the gradient's sign. Rounding flips about epsilon of the signs, which moves the step by
    # the root of that. The loss hardly notices, as those are the smallest gradients, but the next gradient does.
    return Tolerances(epsilon, 4 * epsilon, math.sqrt(epsilon), 8 * epsilon, epsilon / 8, 6 * math.sqrt(epsilon))


#: Tightest first. TF32 and HF32 multiply with about as many digits as fp16.
TOLERANCES = {
    "fp32": Tolerances(1e-4, 1e-4, 1e-4, 1e-5, 1e-7, 0.02),
    "tf32": _roundings(2**-10),
    "fp16": _roundings(2**-10),
    "bf16": _roundings(2**-7),
}


@dataclass(frozen=True)
class Verdict:
    passed: bool
    lines: list[str]


def relative(value: float, expected: float) -> float:
    """Infinite where either is not finite, so that no NaN ever passes."""
    if not math.isfinite(value + expected):
        return math.inf
    return abs(value - expected) / abs(expected) if expected else math.inf if value else 0.0


def require_same_subject(ours: Subject, theirs: Subject) -> None:
    first = _comparable(ours, theirs)
    second = _comparable(theirs, ours)
    differences = dict.fromkeys(_differences("", first, second))
    if differences:
        raise InputError(f"the traces are not of the same training: {'; '.join(differences)}.")


def _comparable(subject: Subject, other: Subject) -> dict[str, Any]:
    """What `subject` says that `other` can be held to. A trace of format 1 says less, and in other spellings."""
    facts = subject.model_dump()
    if subject.fingerprints is None or other.fingerprints is None:
        del facts["fingerprints"]
    model_type = subject.model.get("model_type")
    family = family_with("model_types", model_type) if model_type else None
    if subject.fingerprints is None and family is not None:
        others = {key: value for key, value in subject.model.items() if key not in _RESPELLED_KEYS}
        facts["model"] = others | dict(family.identity(subject.model))
    return facts


def _differences(key: str, ours: Any, theirs: Any) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for inner in ours | theirs:
            yield from _differences(f"{key}.{inner}".lstrip("."), ours.get(inner), theirs.get(inner))
    elif ours != theirs:
        yield _DIGESTS.get(key, f"{key} is {ours} in one and {theirs} in the other")


def measure_rounding(rounded: Trace, exact: Trace) -> Rounding | None:
    """From two runs of the stock model. None if the one in half precision overflowed, and so says nothing."""
    ours, theirs = _gradients(rounded), _gradients(exact)
    gradients = {name: _distance(ours[name], theirs[name]) for name in theirs}
    # The norm can be off by as much as the whole gradient is.
    whole = relative(exact.grad_norms[0] + math.hypot(*gradients.values()), exact.grad_norms[0])
    rounding = Rounding(
        loss=max(map(relative, rounded.losses, exact.losses)),
        grad_norm=max(whole / _ROUNDING_FACTOR, *map(relative, rounded.grad_norms, exact.grad_norms)),
        movement=_off(rounded.movement, exact.movement),
        whole_gradient=whole,
        gradients=gradients,
        activations={
            _name(a): _off(a.activations, b.activations)
            for a, b in zip(rounded.layers, exact.layers, strict=True)
            if a.activations is not None
        },
    )
    return rounding if math.isfinite(rounding.loss + rounding.grad_norm + rounding.movement) else None


def _widened(limit: Tolerances, rounding: Rounding) -> Tolerances:
    return replace(
        limit,
        loss=max(limit.loss, _ROUNDING_FACTOR * rounding.loss),
        grad_norm=max(limit.grad_norm, _ROUNDING_FACTOR * rounding.grad_norm),
        later_grad_norm=max(limit.later_grad_norm, _ROUNDING_FACTOR * rounding.grad_norm),
        # Less, since it must stay below the 1 of an optimizer that does nothing.
        movement=max(limit.movement, min(2 * rounding.movement, 0.8)),
    )


def judge(trace: Trace, reference: Trace, slack: float = 1.0) -> Verdict:
    """`slack` multiplies every tolerance."""
    require_same_subject(trace.subject, reference.subject)
    if _outline(trace) != _outline(reference) or not {trace.arithmetic, reference.arithmetic} <= TOLERANCES.keys():
        raise InputError("the traces do not hold the same updates and parameters. Record them again.")
    arithmetic = max(trace.arithmetic, reference.arithmetic, key=list(TOLERANCES).index)
    limit = Tolerances(*(slack * value for value in astuple(TOLERANCES[arithmetic])))
    measured = trace.rounding or reference.rounding
    rounding = measured or Rounding()
    limit = _widened(limit, rounding)
    lines = [
        f"Run:        {trace.made_on}, {trace.arithmetic}",
        f"Reference:  {reference.made_on}, {reference.arithmetic}",
        f"Tolerances for {arithmetic}{f' x {slack:g}' * (slack != 1)}: loss {limit.loss:.2g} and gradient norm "
        f"{limit.grad_norm:.2g} ({limit.later_grad_norm:.2g} after update 1), relative;",
        f"  a parameter's gradient {limit.gradient:.2g} of its norm + {limit.of_whole:.2g} of the whole gradient's;",
        f"  the weights' movement {limit.movement:.2g} of itself",
        *[f"  Widened where the stock model's own rounding needs it, to {_ROUNDING_FACTOR} x that."] * bool(measured),
        "",
        f"{'update':>6} {'loss':>12} {'reference':>12} {'off by':>8} {'grad norm':>12} {'reference':>12} {'off by':>8}",
    ]
    late = []
    rows = zip(trace.losses, reference.losses, trace.grad_norms, reference.grad_norms, strict=True)
    for step, (loss, loss_wanted, norm, norm_wanted) in enumerate(rows, 1):
        loss_off, norm_off = relative(loss, loss_wanted), relative(norm, norm_wanted)
        lines.append(
            f"{step:>6} {loss:>12.6f} {loss_wanted:>12.6f} {loss_off:>8.1e} "
            f"{norm:>12.6f} {norm_wanted:>12.6f} {norm_off:>8.1e}"
        )
        norm_limit = limit.grad_norm if step == 1 else limit.later_grad_norm
        checks = (("loss", loss_off > limit.loss), ("gradient norm", norm_off > norm_limit))
        late += [f"the {what} of update {step}" for what, departs in checks if departs]
    moved = _off(trace.movement, reference.movement)
    late += ["the weights' movement"] * (moved > limit.movement)
    lines += ["", f"The weights' movement over all updates is off by {moved:.1e}."]
    errors = _gradient_errors(trace, reference, limit, rounding)
    ranked = sorted(errors, key=lambda name: -errors[name][1])
    departing = [name for name in ranked if errors[name][1] > 1]
    lines += [f"Gradients of update 1: {len(errors) - len(departing)} of {len(errors)} agree. Furthest off:"]
    lines += [
        f"  {name}: {errors[name][0]:.1e} of its norm, {errors[name][1]:.3g} x its tolerance"
        for name in departing[:_LISTED] or ranked[:1]
    ]
    if not departing and not late:
        if rounding.whole_gradient > _MOST_ROUNDING:
            doubt = (
                f"INCONCLUSIVE: nothing departs, but {arithmetic} alone moves the stock model's gradient by "
                f"{rounding.whole_gradient:.0%}, in which a fault could hide. Use --set train.precision=fp32."
            )
            return Verdict(False, [*lines, "", doubt])
        if trace.departed or reference.departed:
            return Verdict(False, [*lines, "", "FAIL: they agree, but a trace failed its own check when recorded."])
        return Verdict(True, [*lines, "", "PASS: the same training."])
    cause = _first_departure(trace, reference, limit, rounding, departing) or (
        f"the first update's gradients agree, but {late[0]} does not."
    )
    return Verdict(False, [*lines, "", f"FAIL: {cause}"])


def _outline(trace: Trace) -> object:
    shapes = [{name: len(values) for name, values in layer.gradients.items()} for layer in trace.layers]
    return len(trace.losses), len(trace.grad_norms), shapes, len(trace.movement)


def _distance(a: Any, b: Any) -> float:
    distance = float(np.linalg.norm(a - b))
    return distance if math.isfinite(distance) else math.inf


def _off(values: Any, expected: Any) -> float:
    norm = float(np.linalg.norm(expected))
    return relative(norm + _distance(values, expected), norm)


def _gradients(trace: Trace) -> dict[str, Any]:
    return {name: sketch for layer in trace.layers for name, sketch in layer.gradients.items()}


def _gradient_errors(
    trace: Trace, reference: Trace, limit: Tolerances, rounding: Rounding
) -> dict[str, tuple[float, float]]:
    """Per parameter, its distance as a share of its norm, and as a multiple of what is allowed."""
    ours, theirs = _gradients(trace), _gradients(reference)
    errors = {}
    for name, wanted in theirs.items():
        distance, norm = _distance(ours[name], wanted), float(np.linalg.norm(wanted))
        allowed = limit.gradient * norm + limit.of_whole * reference.grad_norms[0]
        allowed = max(allowed, _ROUNDING_FACTOR * rounding.gradients.get(name, 0))
        errors[name] = (relative(norm + distance, norm), relative(allowed + distance, allowed))
    return errors


def _first_departure(
    trace: Trace, reference: Trace, limit: Tolerances, rounding: Rounding, departing: list[str]
) -> str | None:
    """A wrong output spoils every layer after it, and a wrong backward pass every layer before it."""
    for ours, theirs in zip(trace.layers, reference.layers, strict=True):
        is_block = ours.activations is not None and theirs.activations is not None
        allowed = max(limit.gradient, _ROUNDING_FACTOR * rounding.activations.get(_name(ours), 0))
        if is_block and (off := _off(ours.activations, theirs.activations)) > allowed:
            return f"the first layer that departs is {_name(ours)}, in the forward pass, by {off:.1e}."
    for layer in reversed(trace.layers):
        if worst := next((name for name in departing if name in layer.gradients), None):
            return f"the first layer that departs is {_name(layer)}, in the backward pass: the gradient of {worst}."
    return None


def _name(layer: Layer) -> str:
    return " + ".join(layer.modules)
