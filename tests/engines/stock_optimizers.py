"""Replaying a Trace's gradients through a stock optimizer, to compare where the weights end up."""

import torch

#: These settings leave `betas` and `eps` to the optimizer's own defaults.
OWN_DEFAULTS = {"betas": None, "eps": None}


def starting_weights(trace):
    """Return the trained weights before the trace's first update, by name, as tensors for an optimizer."""
    return {name: torch.tensor(trace.weights[0][name], requires_grad=True) for name in trace.grads[0]}


def assert_same_updates(trace, stock_optimizer, weights, clip_grad_norm=None):
    """Step `stock_optimizer`, which has `weights`, with the trace's gradients. It must end where the trace did."""
    for grads, step in zip(trace.grads, trace.steps, strict=True):
        for name, weight in weights.items():
            weight.grad = torch.tensor(grads[name])
        if clip_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights.values(), clip_grad_norm, torch.tensor(step.grad_norm))
        stock_optimizer.step()

    for name, stock_weight in weights.items():
        first = torch.tensor(trace.weights[0][name])
        last = torch.tensor(trace.weights[-1][name])
        assert (last - stock_weight).norm() <= 1e-3 * (last - first).norm(), name
