"""Tests that need a real CUDA device, which `ci/gpu` runs.

Each also runs under emulation, which keeps the test itself working between runs on hardware.
"""

import pytest

from tests.harness import run_trace
from tests.jobs import column, layout, write_job
from tests.reference import assert_parity, samples_for

pytestmark = pytest.mark.parametrize("emulate", [pytest.param(False, marks=pytest.mark.gpu), True])


def trace_on_cuda(job, model, samples, emulate):
    return run_trace(job, model, samples, platform="cuda", emulate=emulate)


def gradient_norms(trace):
    return [step.grad_norm for step in trace.steps]


@pytest.mark.parametrize(
    ("model", "options"),
    [("llama", {}), ("gpt2", {"zero": 0, "recompute": "full"}), ("mistral", {"recompute": "selective"}), ("toy", {})],
)
def test_fp32_has_parity_with_the_plain_loop_on_cpu(emulate, model, options):
    job = layout(micro=2, **options).with_values(backend={"tf32": False})
    samples = samples_for(model)

    trace = trace_on_cuda(job, model, samples, emulate)

    assert_parity(model, samples, trace)


@pytest.mark.parametrize("model", ["cogvideox", "pyramid_flow", "wan"])
def test_a_video_model_has_parity_on_several_frames(emulate, model):
    """The latents are made up, so this test also runs on a machine that has no av to decode videos."""
    job = layout(micro=2)
    samples = samples_for(model)

    trace = trace_on_cuda(job, model, samples, emulate)

    assert_parity(model, samples, trace)


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_recompute_repeats_the_devices_dropout(emulate, mode):
    samples = samples_for("gpt2")

    stored = trace_on_cuda(layout(micro=2, recompute="none"), "gpt2-dropout", samples, emulate)
    recomputed = trace_on_cuda(layout(micro=2, recompute=mode), "gpt2-dropout", samples, emulate)

    assert gradient_norms(recomputed) == pytest.approx(gradient_norms(stored), rel=1e-4)


@pytest.mark.parametrize(("precision", "epsilon"), [("bf16", 2**-7), ("fp16", 2**-10)])
def test_xb_train_in_half_precision_follows_the_cpu(xb, emulate, precision, epsilon):
    assert xb("train", write_job(), "--platform", "cpu", "--output", "cpu").status == 0
    job = write_job(train={"precision": precision, "loss_scale": 256})
    options = ["--platform", "cuda", "--devices", 1]
    if emulate:
        options.append("--emulate")

    result = xb("train", job, *options)

    assert result.status == 0, result.err
    assert column("loss") == pytest.approx(column("loss", "cpu"), rel=epsilon)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "cpu"), rel=4 * epsilon)
