"""Compare the losses and gradient norms of two runs, update by update, for `xb compare` and `xb report`."""

import numpy as np

from xbackend.verify.curves import Curves, Series, Steps, align_series
from xbackend.verify.metrics_log import COMPARED_METRICS
from xbackend.verify.verdict import Verdict

#: Relative tolerances for the losses. Rounding differences grow over a run, so these are wider than `xb verify`'s.
_FP32_TOLERANCE = 1e-3
_DEFAULT_TOLERANCE = 0.02
#: Gradient norms have spikes, whose heights differ between equivalent runs. So only their mean error is checked,
#: against this multiple of the losses' tolerance.
_GRAD_NORM_FACTOR = 5


def compare_curves(first: Curves, second: Curves, tolerance: float | None) -> Verdict:
    """Compare the losses and gradient norms of `second` with those of `first`, at the steps that both have.

    `tolerance` is the largest relative error of a loss. If it is None, the runs' precision decides it.
    """
    if tolerance:
        basis = "as given"
    else:
        number_formats = {run.number_format or "an unknown precision" for run in (first, second)}
        basis = "for " + " and ".join(sorted(number_formats))
        tolerance = _FP32_TOLERANCE if number_formats == {"fp32"} else _DEFAULT_TOLERANCE

    lines = [
        f"A: {first.name}, {_describe_steps(first)}",
        f"B: {second.name}, {_describe_steps(second)}",
        f"Tolerances {basis}: |B - A| / |A| at most {tolerance:.3g} for the loss of every update, and "
        f"{_GRAD_NORM_FACTOR * tolerance:.3g} on average for the gradient norm",
        "",
    ]

    common_steps = np.intersect1d(first.steps, second.steps, assume_unique=True)
    failure = _explain_why_not_comparable(first, second, common_steps)
    if failure is None:
        for metric in COMPARED_METRICS:
            errors = _compute_relative_errors(first[metric], second[metric])
            if errors.steps.size == 0:
                continue
            lines.append(_describe_errors(metric, errors))
            if failure is None:
                failure = _describe_tolerance_failure(metric, errors, tolerance)
        lines += ["The gradients of single layers were not compared: `xb verify` does that.", ""]

    if failure is not None:
        return Verdict(passed=False, lines=[*lines, f"FAIL: {failure}."])

    conclusion = "PASS: the curves agree"
    steps_in_either = first.steps.size + second.steps.size - common_steps.size
    if common_steps.size < steps_in_either:
        conclusion += f", but they have only {common_steps.size} of {steps_in_either} updates in common"
    return Verdict(passed=True, lines=[*lines, f"{conclusion}."])


def _explain_why_not_comparable(first: Curves, second: Curves, common_steps: Steps) -> str | None:
    """Return why a comparison would be meaningless, such as a NaN loss, or None if the runs can be compared."""
    for run in (first, second):
        if run.steps.size == 0:
            return f"{run.name} has no updates"

    for run in (first, second):
        if run.nonfinite_steps:
            return f"{run.name} is not finite at update {run.nonfinite_steps[0]}"

        grad_norms = run["grad_norm"]
        skipped_steps = grad_norms.steps[np.isnan(grad_norms.values)]
        if common_steps.size > 0 and np.isin(common_steps, skipped_steps).all():
            return f"{run.name} skipped every update that the runs have in common"

    losses = align_series(first["loss"], second["loss"])
    if losses.steps.size == 0:
        return "the runs have no update with a loss in common"
    return None


def _compute_relative_errors(first: Series, second: Series) -> Series:
    """Return |second - first| / |first| where both are finite. The error is infinite where only `first` is zero."""
    aligned = align_series(first, second)
    with np.errstate(all="ignore"):
        errors = np.abs(aligned.second_values - aligned.first_values) / np.abs(aligned.first_values)

    # Two zeros would otherwise give NaN.
    errors[aligned.first_values == aligned.second_values] = 0.0
    return Series(aligned.steps, errors)


def _describe_errors(metric: str, errors: Series) -> str:
    """Return the report's line for one metric: its mean error, and its largest error with the step."""
    worst = errors.values.argmax()
    return (
        f"{COMPARED_METRICS[metric]}, {errors.steps.size} in common: off by {errors.values.mean():.1e} on average, "
        f"{errors.values[worst]:.1e} at update {errors.steps[worst]}"
    )


def _describe_tolerance_failure(metric: str, errors: Series, tolerance: float) -> str | None:
    """Say how a metric's errors exceed the tolerance, or return None if they do not."""
    if metric == "grad_norm":
        mean_error = float(errors.values.mean())
        if mean_error > _GRAD_NORM_FACTOR * tolerance:
            return f"the gradient norms are {mean_error:.2%} apart"
        return None

    over_tolerance = np.flatnonzero(errors.values > tolerance)
    if over_tolerance.size == 0:
        return None
    earliest = over_tolerance[0]
    label = COMPARED_METRICS[metric]
    return f"the {label} departs at update {errors.steps[earliest]}, by {errors.values[earliest]:.2%}"


def _describe_steps(run: Curves) -> str:
    if run.steps.size == 0:
        return "no updates"
    return f"updates {run.steps[0]} to {run.steps[-1]}"
