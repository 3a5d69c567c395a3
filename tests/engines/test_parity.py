"""The conformance suite: every layout trains as the plain loop does."""

import pytest

from tests.harness import run_trace
from tests.jobs import GLOBAL_BATCH, layout
from tests.reference import assert_gradients, assert_parity, plain_loop, samples_for, with_weights

SP = {"sequence_parallel": True}
NO_OVERLAP = {"overlap_grad_reduce": False, "overlap_param_gather": False}
LAYOUTS = {
    "one": {"micro": 2},
    "dp2-zero0": {"dp": 2, "zero": 0},
    "dp2-zero1": {"dp": 2, "micro": 2},
    "dp2-zero1-no-overlap": {"dp": 2, **NO_OVERLAP},
    "tp2": {"tp": 2, "micro": 2},
    "tp2-sp": {"tp": 2, "micro": 2, **SP},
    "tp4-sp-zero0": {"tp": 4, "micro": 2, "zero": 0, **SP},
    "pp2": {"pp": 2},
    "pp3": {"pp": 3, "micro": 2},
    "pp2-interleaved": {"pp": 2, "virtual_stages": 2},
    "cp2": {"cp": 2, "micro": 2},
    "cp4": {"cp": 4, "micro": 2},
    "recompute-full": {"recompute": "full", "tp": 2, "micro": 2},
    "recompute-selective": {"recompute": "selective", "cp": 2, "micro": 2},
    "recompute-first-layer": {"recompute": "full", "recompute_layers": 1, "pp": 2, "micro": 2},
    "dp2-tp2-pp2": {"dp": 2, "tp": 2, "pp": 2, "micro": 2},
    "dp2-tp2-pp2-interleaved-sp": {"dp": 2, "tp": 2, "pp": 2, "virtual_stages": 2, "recompute": "selective", **SP},
    "tp2-pp2-cp2-sp": {"tp": 2, "pp": 2, "cp": 2, "micro": 2, "recompute": "full", **SP},
    "dp2-pp2-cp2-zero0": {"dp": 2, "pp": 2, "cp": 2, "micro": 2, "zero": 0},
    "dp2-pp4": {"dp": 2, "pp": 4, "micro": 2},
}


def check(pretrained, model, platform="cpu", **options):
    samples = samples_for(model)
    assert_parity(
        model, samples, run_trace(layout(**options), model, samples, pretrained(model), platform, platform != "cpu")
    )


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("model", ["llama", "gpt2", "toy"])
def test_layout_has_parity(pretrained, model, name):
    check(pretrained, model, **LAYOUTS[name])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mistral", {"tp": 2, "cp": 2}),
        ("qwen2", {"tp": 2, "pp": 2}),
        ("qwen3", {"tp": 2, "dp": 2}),
        ("qwen3", {"tp": 2, "pp": 2, **SP}),
        ("llama-tied-biased", {"tp": 2, "pp": 2, **SP}),
        ("llama-dynamic-rope", {"cp": 2}),
        ("llama-three-heads", {"cp": 2}),
        ("llama-few-words", {"tp": 4}),
        ("gpt2-untied", {"tp": 2, "pp": 2}),
    ],
    ids=str,
)
def test_variant_has_parity(pretrained, model, options):
    check(pretrained, model, micro=2, **options)


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_emulated_platform_has_parity(pretrained, platform):
    check(pretrained, "gpt2", platform, **LAYOUTS["tp2-pp2-cp2-sp"])


@pytest.mark.parametrize("name", ["dp2-zero0", "dp2-zero1-no-overlap", "tp2-pp2-cp2-sp"])
@pytest.mark.parametrize(("precision", "epsilon"), [("bf16", 2**-7), ("fp16", 2**-10)])
@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_half_precision_stays_within_a_few_roundings(pretrained, model, precision, epsilon, name):
    samples = samples_for(model)
    trace = run_trace(layout(precision=precision, **LAYOUTS[name]), model, samples, pretrained(model))
    batches = [samples[start : start + GLOBAL_BATCH] for start in range(0, len(samples), GLOBAL_BATCH)]
    for weights, batch, grads, step in zip(trace.weights, batches, trace.grads, trace.steps, strict=False):
        unscaled = {key: grad / (step.loss_scale or 1) for key, grad in grads.items()}
        assert_gradients(model, weights, batch, unscaled, relative=8 * epsilon, of_whole=epsilon / 8)
    losses, norms = zip(*plain_loop(with_weights(model, trace.weights[0]), batches), strict=True)
    assert trace.losses == pytest.approx(losses, rel=epsilon)
    assert [step.grad_norm for step in trace.steps] == pytest.approx(norms, rel=4 * epsilon)
