"""Compare a run's trace with a reference trace, and write the PASS or FAIL report of `xb verify`.

A `Trace` has the loss and gradient norm of each update, each layer's activations and gradients in the first update, and
the total change in the weights. Gradients and weights are stored as count sketches: short vectors that approximately
preserve distances. The tolerances are widened by the errors that half precision alone causes in the library's model.
"""

from dataclasses import dataclass

import numpy as np

from xbackend.errors import InputError
from xbackend.verify.distances import as_fraction_of, relative_distance, relative_error, vector_distance
from xbackend.verify.identity import require_same_training
from xbackend.verify.tolerances import ROUNDING_FACTOR, TOLERANCES, Tolerances, pick_coarser_format
from xbackend.verify.trace import LayerTrace, RoundingErrors, Trace

_MAX_LISTED_GRADIENTS = 8
#: Where rounding alone moves the total gradient by more than this fraction, a real fault could hide in the noise.
_MAX_CONCLUSIVE_ROUNDING = 0.1


@dataclass(frozen=True)
class Verdict:
    """The result of comparing two runs."""

    passed: bool
    #: The report for the user. Its last line begins with PASS, FAIL or INCONCLUSIVE.
    lines: list[str]


@dataclass(frozen=True)
class _ValuePair:
    """A number that both traces have, such as the loss of one update."""

    value: float
    expected: float

    @property
    def error(self) -> float:
        return relative_error(self.value, self.expected)

    def format_cells(self) -> str:
        return f"{self.value:>12.6f} {self.expected:>12.6f} {self.error:>8.1e}"


@dataclass(frozen=True)
class _Update:
    """The loss and gradient norm of one update, which `step` counts from 1."""

    step: int
    loss: _ValuePair
    grad_norm: _ValuePair


@dataclass(frozen=True)
class _GradientError:
    """How far one parameter's gradient in the first update is from the reference's."""

    parameter: str
    fraction_of_norm: float
    multiple_of_tolerance: float

    @property
    def exceeds_tolerance(self) -> bool:
        return self.multiple_of_tolerance > 1


def compare_traces(trace: Trace, reference: Trace, slack: float = 1.0) -> Verdict:
    """Compare `trace` with `reference`, within the tolerances of the coarser number format multiplied by `slack`.

    Raises an InputError if the two are not traces of the same training.
    """
    require_same_training(trace.identity, reference.identity)
    _require_same_contents(trace, reference)

    comparison = _Comparison(trace, reference, slack)
    failure = comparison.describe_failure()

    lines = [
        *comparison.describe_tolerances(),
        "",
        *comparison.describe_updates(),
        "",
        *comparison.describe_weights_and_gradients(),
        "",
        failure or "PASS: the same training.",
    ]
    return Verdict(passed=failure is None, lines=lines)


def _require_same_contents(trace: Trace, reference: Trace) -> None:
    """Raise an InputError unless both traces have a known number format, and values of the same names and sizes."""
    are_formats_known = trace.number_format in TOLERANCES and reference.number_format in TOLERANCES
    update_counts = {len(trace.losses), len(trace.grad_norms), len(reference.losses), len(reference.grad_norms)}
    is_comparable = (
        are_formats_known
        and len(update_counts) == 1
        and len(trace.weight_change) == len(reference.weight_change)
        and _measure_sketch_lengths(trace.layers) == _measure_sketch_lengths(reference.layers)
        and _have_same_channel_counts(trace.layers, reference.layers)
    )
    if not is_comparable:
        raise InputError("the traces do not hold the same updates and parameters. Record them again.")


def _measure_sketch_lengths(layers: list[LayerTrace]) -> list[dict[str, int]]:
    """Return, for each layer, the length of each parameter's gradient sketch."""
    sizes = []
    for layer in layers:
        sizes.append({name: len(sketch) for name, sketch in layer.gradient_sketches.items()})
    return sizes


def _have_same_channel_counts(layers: list[LayerTrace], reference_layers: list[LayerTrace]) -> bool:
    """Return whether the activations have the same length in every layer for which both traces have recorded them."""
    for layer, reference_layer in zip(layers, reference_layers, strict=True):
        activations = layer.activation_mean_squares
        expected = reference_layer.activation_mean_squares
        if activations is not None and expected is not None and len(activations) != len(expected):
            return False
    return True


class _Comparison:
    """The errors of a trace against its reference, with the tolerances that apply to them."""

    def __init__(self, trace: Trace, reference: Trace, slack: float) -> None:
        self._trace = trace
        self._reference = reference
        self._slack = slack
        self._number_format = pick_coarser_format(trace.number_format, reference.number_format)

        measured_rounding = trace.rounding_errors or reference.rounding_errors
        self._is_rounding_measured = measured_rounding is not None
        self._rounding = measured_rounding or RoundingErrors()
        self._tolerances = TOLERANCES[self._number_format].scaled(slack).widened(self._rounding)

        self._updates = _pair_updates(trace, reference)
        self._weight_change_error = relative_distance(trace.weight_change, reference.weight_change)
        self._gradient_errors = _rank_gradient_errors(trace, reference, self._tolerances, self._rounding)
        self._failing_gradients = [error for error in self._gradient_errors if error.exceeds_tolerance]

    def describe_failure(self) -> str | None:
        """Return the report's FAIL or INCONCLUSIVE line, or None if the trace passes.

        The losses, gradient norms, gradients and weight change decide whether the trace fails. Activations only help to
        locate the cause: a mismatch in the forward pass is reported in preference to one in the backward pass.
        """
        failing_value = self._find_first_failing_value()
        if self._failing_gradients or failing_value:
            cause = self._locate_forward_mismatch() or self._locate_backward_mismatch()
            if cause is None:
                cause = f"the first update's gradients agree, but {failing_value} does not."
            return f"FAIL: {cause}"

        if self._rounding.total_gradient > _MAX_CONCLUSIVE_ROUNDING:
            return (
                f"INCONCLUSIVE: everything is within tolerance, but {self._number_format} alone changes the stock "
                f"model's gradient by {self._rounding.total_gradient:.0%}, which could hide a fault. "
                "Use --set train.precision=fp32."
            )

        if self._trace.failed_verification or self._reference.failed_verification:
            return "FAIL: the traces agree, but one failed its own check when recorded."
        return None

    def _find_first_failing_value(self) -> str | None:
        """Name the earliest loss or gradient norm that is out of tolerance, or else the weight change if that is."""
        tolerances = self._tolerances
        for update in self._updates:
            if update.loss.error > tolerances.loss:
                return f"the loss of update {update.step}"

            norm_tolerance = tolerances.grad_norm if update.step == 1 else tolerances.later_grad_norm
            if update.grad_norm.error > norm_tolerance:
                return f"the gradient norm of update {update.step}"

        if self._weight_change_error > tolerances.weight_change:
            return "the weight change"
        return None

    def _locate_forward_mismatch(self) -> str | None:
        """Name the earliest block whose output is out of tolerance. Its error propagates to every later block."""
        for layer, reference_layer in zip(self._trace.layers, self._reference.layers, strict=True):
            activations = layer.activation_mean_squares
            expected = reference_layer.activation_mean_squares
            if activations is None or expected is None:
                continue

            rounding_error = self._rounding.activations.get(layer.name, 0)
            tolerance = max(self._tolerances.gradient, ROUNDING_FACTOR * rounding_error)
            error = relative_distance(activations, expected)
            if error > tolerance:
                return f"the first layer that differs is {layer.name}, in the forward pass, by {error:.1e}."
        return None

    def _locate_backward_mismatch(self) -> str | None:
        """Name the last layer whose gradient is out of tolerance. Its error propagates to every layer before it."""
        for layer in reversed(self._trace.layers):
            for error in self._failing_gradients:
                if error.parameter in layer.gradient_sketches:
                    return (
                        f"the first layer that differs is {layer.name}, in the backward pass: "
                        f"the gradient of {error.parameter}.{self._note_differing_loss()}"
                    )
        return None

    def _note_differing_loss(self) -> str:
        """Return a sentence if the first loss differs, which no fault of the backward pass can cause."""
        if self._updates[0].loss.error <= self._tolerances.loss:
            return ""
        return " The first loss differs too, so look at the forward pass and at how the loss is computed."

    def describe_tolerances(self) -> list[str]:
        """Return the head of the report: where each trace was made, and the tolerances."""
        tolerances = self._tolerances
        basis = self._number_format
        if self._slack != 1:
            basis += f" x {self._slack:g}"

        lines = [
            f"Run:        {self._trace.produced_by}, {self._trace.number_format}",
            f"Reference:  {self._reference.produced_by}, {self._reference.number_format}",
            f"Tolerances for {basis}: loss {tolerances.loss:.2g} and gradient norm {tolerances.grad_norm:.2g} "
            f"({tolerances.later_grad_norm:.2g} after update 1), relative;",
            f"  a parameter's gradient {tolerances.gradient:.2g} of its norm + "
            f"{tolerances.of_total_norm:.2g} of the whole gradient's;",
            f"  the weight change {tolerances.weight_change:.2g} of itself",
        ]
        if self._is_rounding_measured:
            lines.append(f"  Widened where the stock model's own rounding needs it, to {ROUNDING_FACTOR} x that.")
        return lines

    def describe_updates(self) -> list[str]:
        """Return a table of each update's loss and gradient norm, beside the reference's."""
        reference_headings = f"{'reference':>12} {'off by':>8}"
        lines = [f"{'update':>6} {'loss':>12} {reference_headings} {'grad norm':>12} {reference_headings}"]
        for update in self._updates:
            lines.append(f"{update.step:>6} {update.loss.format_cells()} {update.grad_norm.format_cells()}")
        return lines

    def describe_weights_and_gradients(self) -> list[str]:
        """Return the error of the weight change, and the failing gradients, or the worst one if all agree."""
        total = len(self._gradient_errors)
        agreeing = total - len(self._failing_gradients)
        lines = [
            f"The weight change over all updates is off by {self._weight_change_error:.1e}.",
            f"Gradients of update 1: {agreeing} of {total} agree. Furthest off:",
        ]

        listed = self._failing_gradients[:_MAX_LISTED_GRADIENTS]
        if not listed:
            listed = self._gradient_errors[:1]
        for error in listed:
            lines.append(
                f"  {error.parameter}: {error.fraction_of_norm:.1e} of its norm, "
                f"{error.multiple_of_tolerance:.3g} x its tolerance"
            )
        return lines


def _pair_updates(trace: Trace, reference: Trace) -> list[_Update]:
    """Put the loss and gradient norm of each update beside those of the reference."""
    losses = map(_ValuePair, trace.losses, reference.losses)
    grad_norms = map(_ValuePair, trace.grad_norms, reference.grad_norms)

    updates = []
    for step, (loss, grad_norm) in enumerate(zip(losses, grad_norms, strict=True), start=1):
        updates.append(_Update(step=step, loss=loss, grad_norm=grad_norm))
    return updates


def _rank_gradient_errors(
    trace: Trace, reference: Trace, tolerances: Tolerances, rounding: RoundingErrors
) -> list[_GradientError]:
    """Return the error of every parameter's gradient, beginning with the one that is furthest out of tolerance."""
    gradients = trace.gradients_by_name()
    total_norm = reference.grad_norms[0]

    errors = []
    for name, expected in reference.gradients_by_name().items():
        distance = vector_distance(gradients[name], expected)
        own_norm = float(np.linalg.norm(expected))

        allowed_distance = tolerances.gradient * own_norm + tolerances.of_total_norm * total_norm
        allowed_distance = max(allowed_distance, ROUNDING_FACTOR * rounding.gradients.get(name, 0))

        error = _GradientError(
            parameter=name,
            fraction_of_norm=as_fraction_of(distance, own_norm),
            multiple_of_tolerance=as_fraction_of(distance, allowed_distance),
        )
        errors.append(error)

    return sorted(errors, key=lambda error: error.multiple_of_tolerance, reverse=True)
