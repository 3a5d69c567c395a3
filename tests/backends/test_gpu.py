"""What needs a real CUDA device. `ci/gpu` runs these. Emulated, they keep the tests themselves working."""

import pytest

from tests.harness import run_trace
from tests.jobs import column, layout, write_job
from tests.reference import assert_parity, samples_for

pytestmark = pytest.mark.parametrize("emulate", [pytest.param(False, marks=pytest.mark.gpu), True])


@pytest.mark.parametrize(
    ("model", "options"),
    [("llama", {}), ("gpt2", {"zero": 0, "recompute": "full"}), ("mistral", {"recompute": "selective"}), ("toy", {})],
)
def test_fp32_has_parity_with_the_plain_loop_on_cpu(emulate, model, options):
    job, samples = layout(micro=2, **options).with_values(backend={"tf32": False}), samples_for(model)
    assert_parity(model, samples, run_trace(job, model, samples, None, "cuda", emulate))


@pytest.mark.parametrize("model", ["cogvideox", "pyramid_flow", "wan"])
def test_a_video_model_has_parity_on_several_frames(emulate, model):
    """Its latents are made up, so this holds on a machine that has no av to decode videos."""
    job, samples = layout(micro=2), samples_for(model)
    assert_parity(model, samples, run_trace(job, model, samples, None, "cuda", emulate))


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_recompute_repeats_the_devices_dropout(emulate, mode):
    kept, redone = (
        run_trace(layout(micro=2, recompute=recompute), "gpt2-dropout", samples_for("gpt2"), None, "cuda", emulate)
        for recompute in ("none", mode)
    )
    assert [step.grad_norm for step in redone.steps] == pytest.approx([step.grad_norm for step in kept.steps], rel=1e-4)


@pytest.mark.parametrize(("precision", "epsilon"), [("bf16", 2**-7), ("fp16", 2**-10)])
def test_xb_train_in_half_precision_follows_the_cpu(xb, emulate, precision, epsilon):
    assert xb("train", write_job(), "--platform", "cpu", "--output", "cpu").status == 0
    job = write_job(train={"precision": precision, "loss_scale": 256})
    result = xb("train", job, "--platform", "cuda", "--devices", 1, *["--emulate"] * emulate)
    assert result.status == 0, result.err
    assert column("loss") == pytest.approx(column("loss", "cpu"), rel=epsilon)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "cpu"), rel=4 * epsilon)
