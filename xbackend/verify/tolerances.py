"""The tolerances within which `xb verify` accepts a few updates of a job as equal to those of its reference.

The base tolerances depend on the number format. They can be widened by `RoundingErrors`: the errors that half precision
alone causes in the stock (unmodified) library model.
"""

import math
from dataclasses import astuple, dataclass, replace

from xbackend.verify.distances import as_fraction_of, relative_distance, relative_error, vector_distance
from xbackend.verify.trace import RoundingErrors, Trace

#: A run may be this many times further from fp32 than the stock model is in the same precision. The two round
#: independently, and each measured error is a single draw.
ROUNDING_FACTOR = 4
#: The change in the weights gets a smaller factor and a cap, since an optimizer that does nothing has a relative error
#: of exactly 1 and must still fail.
_WEIGHT_CHANGE_ROUNDING_FACTOR = 2
_MAX_WEIGHT_CHANGE_TOLERANCE = 0.8


@dataclass(frozen=True)
class Tolerances:
    """The largest relative errors with which two traces count as the same training."""

    loss: float
    #: For the gradient norm of the first update, which both runs compute at equal weights.
    grad_norm: float
    #: For the gradient norms of the later updates.
    later_grad_norm: float
    #: A parameter's gradient may be off by `gradient` times its own norm, plus `of_total_norm` times the norm of all
    #: the gradients together.
    gradient: float
    of_total_norm: float
    #: For the change in the weights over all updates.
    weight_change: float

    def scaled(self, factor: float) -> "Tolerances":
        """Return these tolerances, each multiplied by `factor`."""
        values = [factor * value for value in astuple(self)]
        return Tolerances(*values)

    def widened(self, rounding: RoundingErrors) -> "Tolerances":
        """Return these tolerances, raised where the stock model's own rounding errors need more room."""
        grad_norm_room = ROUNDING_FACTOR * rounding.grad_norm
        weight_change_room = min(_WEIGHT_CHANGE_ROUNDING_FACTOR * rounding.weight_change, _MAX_WEIGHT_CHANGE_TOLERANCE)
        return replace(
            self,
            loss=max(self.loss, ROUNDING_FACTOR * rounding.loss),
            grad_norm=max(self.grad_norm, grad_norm_room),
            later_grad_norm=max(self.later_grad_norm, grad_norm_room),
            weight_change=max(self.weight_change, weight_change_room),
        )


def _derive_tolerances(epsilon: float) -> Tolerances:
    """Return the tolerances for a number format with the machine epsilon `epsilon`."""
    # Adam's first step is the gradient's sign. Rounding flips about epsilon of the signs, which moves the step by
    # sqrt(epsilon). The flipped gradients are the smallest, so the loss barely changes, but the next gradient does.
    step_error = math.sqrt(epsilon)
    return Tolerances(
        loss=epsilon,
        grad_norm=4 * epsilon,
        later_grad_norm=step_error,
        gradient=8 * epsilon,
        of_total_norm=epsilon / 8,
        weight_change=6 * step_error,
    )


#: The tolerances of each number format, tightest first. TF32 and HF32 multiply with about as many digits as fp16.
TOLERANCES = {
    "fp32": Tolerances(
        loss=1e-4,
        grad_norm=1e-4,
        later_grad_norm=1e-4,
        gradient=1e-5,
        of_total_norm=1e-7,
        weight_change=0.02,
    ),
    "tf32": _derive_tolerances(2**-10),
    "fp16": _derive_tolerances(2**-10),
    "bf16": _derive_tolerances(2**-7),
}


def pick_coarser_format(first: str, second: str) -> str:
    """Return whichever of two number formats has the wider tolerances."""
    tightest_first = list(TOLERANCES)
    return max(first, second, key=tightest_first.index)


def measure_rounding_errors(rounded: Trace, exact: Trace) -> RoundingErrors | None:
    """Measure what half precision alone does, from the stock model's trace in half precision and its trace in fp32.

    Returns None if the run in half precision overflowed, since its errors are then meaningless.
    """
    rounded_gradients = rounded.gradients_by_name()
    gradient_distances = {}
    for name, exact_gradient in exact.gradients_by_name().items():
        gradient_distances[name] = vector_distance(rounded_gradients[name], exact_gradient)

    total_distance = math.hypot(*gradient_distances.values())
    total_gradient_error = as_fraction_of(total_distance, exact.grad_norms[0])

    activation_errors = {}
    for layer, exact_layer in zip(rounded.layers, exact.layers, strict=True):
        activations = layer.activation_mean_squares
        exact_activations = exact_layer.activation_mean_squares
        if activations is not None and exact_activations is not None:
            activation_errors[layer.name] = relative_distance(activations, exact_activations)

    loss_errors = map(relative_error, rounded.losses, exact.losses)
    norm_errors = map(relative_error, rounded.grad_norms, exact.grad_norms)
    rounding = RoundingErrors(
        loss=max(loss_errors),
        # The norm can be off by as much as the total gradient is. The division undoes the factor of `widened`.
        grad_norm=max(total_gradient_error / ROUNDING_FACTOR, *norm_errors),
        weight_change=relative_distance(rounded.weight_change, exact.weight_change),
        total_gradient=total_gradient_error,
        gradients=gradient_distances,
        activations=activation_errors,
    )

    if not math.isfinite(rounding.loss + rounding.grad_norm + rounding.weight_change):
        return None
    return rounding
