"""An imported job has the learning rates that its own trainer's scheduler gives."""

from pathlib import Path

import pytest
import torch
from deepspeed.runtime.lr_schedules import WarmupDecayLR
from diffusers.optimization import get_scheduler
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from tests.dialects.scripts import COGVIDEO, MEGATRON, OPENSORA, PADDLE, PIPE, pipe_job, script_job, write_side_files
from xbackend.training.schedule import learning_rate, with_decay_in_steps

#: The peak rate and the length of the scripts, except for Paddle's.
PEAK_RATE = 1e-3
STEPS = 20


def compute_job_rates(job, schedule=None):
    """Return the rate of each of the job's updates."""
    schedule = schedule or job.schedule
    steps = job.train.steps
    return [learning_rate(schedule, job.optimizer.lr, step, steps) for step in range(1, steps + 1)]


def make_optimizer():
    return torch.optim.SGD([torch.zeros(1)], PEAK_RATE)


def approx_reference_rates(scheduler, *step_arguments):
    """Return the rates that a library's scheduler gives its optimizer, to compare with."""
    rates = []
    for _ in range(STEPS):
        rates.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step(*step_arguments)
    return pytest.approx(rates, rel=1e-9)


@pytest.mark.parametrize(
    ("flags", "first_rate", "warmup_steps", "decay_steps", "style"),
    [
        ("", 0, 0, 20, "linear"),
        (
            "--lr-warmup-iters 4 --lr-warmup-init 1e-4 --lr-decay-style cosine --lr-decay-iters 15",
            1e-4,
            4,
            15,
            "cosine",
        ),
        ("--lr-warmup-fraction 0.125", 0, 2.5, 20, "linear"),
        ("--lr-warmup-samples 96 --lr-decay-style constant", 0, 3, 20, "constant"),
    ],
)
def test_megatrons_schedule(flags, first_rate, warmup_steps, decay_steps, style):
    job = script_job(MEGATRON, "--min-lr", "1e-5", *flags.split()).job
    scheduler = OptimizerParamScheduler(
        make_optimizer(),
        init_lr=first_rate,
        max_lr=PEAK_RATE,
        min_lr=1e-5,
        lr_warmup_steps=warmup_steps,
        lr_decay_steps=decay_steps,
        lr_decay_style=style,
        start_wd=0,
        end_wd=0,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )

    increment = 1
    assert compute_job_rates(job) == approx_reference_rates(scheduler, increment)
    assert not job.optimizer.decay_1d


@pytest.mark.parametrize("kind", ["constant", "constant_with_warmup", "linear", "cosine"])
def test_opensoras_schedule(kind):
    job = script_job(OPENSORA, "--lr_scheduler", kind, "--lr_warmup_steps", "5").job
    scheduler = get_scheduler(kind, make_optimizer(), num_warmup_steps=5, num_training_steps=STEPS)

    assert compute_job_rates(job) == approx_reference_rates(scheduler)
    assert job.optimizer.decay_1d is False
    assert job.optimizer.betas == [0.9, 0.999]
    assert job.optimizer.weight_decay == 0.01


def test_cogvideo_without_a_deepspeed_file_has_its_own_schedule_and_betas():
    job = script_job(COGVIDEO).job
    scheduler = get_scheduler("constant_with_warmup", make_optimizer(), num_warmup_steps=100)

    assert compute_job_rates(job) == approx_reference_rates(scheduler)
    assert job.optimizer.betas == [0.9, 0.95]
    assert job.optimizer.decay_1d is True
    assert job.lora.rank == 128
    assert job.lora.alpha == 64


@pytest.mark.parametrize(("flags", "warmup_steps"), [([], 2), (["--lr_warmup_steps", "5"], 5)])
def test_cogvideo_with_a_deepspeed_file_has_that_files_schedule_and_betas(flags, warmup_steps):
    write_side_files()
    job = script_job(COGVIDEO, *flags).job
    scheduler = WarmupDecayLR(
        make_optimizer(),
        total_num_steps=STEPS,
        warmup_min_lr=0,
        warmup_max_lr=PEAK_RATE,
        warmup_num_steps=warmup_steps,
    )

    assert compute_job_rates(job) == approx_reference_rates(scheduler)
    assert job.optimizer.betas == [0.9, 0.999]
    assert job.parallel.zero == 2
    assert job.cluster.devices_per_node == 4


def test_diffusion_pipes_schedule_and_dataset():
    Path("dataset.toml").write_text(
        "resolutions = [512, [400, 100]]\nenable_ar_bucket = true\nmin_ar = 0.5\nmax_ar = 2.0\nnum_ar_buckets = 3\n"
        "[[directory]]\npath = 'a'\nnum_repeats = 5\n[[directory]]\npath = 'b'\n"
    )
    job = script_job(PIPE, name="run.toml").job

    assert compute_job_rates(job) == approx_reference_rates(LinearLR(make_optimizer(), 1 / 5, total_iters=5))
    assert job.data.resolutions == [512, 200]
    assert job.data.aspect_ratios == [0.5, 1, 2]
    assert [(entry.path, entry.repeats) for entry in job.data.path] == [("a", 5), ("b", 1)]
    assert job.optimizer.betas == [0.9, 0.99]
    assert job.optimizer.eps == 1e-6
    assert job.optimizer.decay_1d is False
    assert job.unsettled == {}


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_diffusion_pipes_rate_decays_over_its_epochs_even_if_max_steps_ends_the_run(kind):
    job = pipe_job(f"epochs = 10\nlr_scheduler = '{kind}'\n{PIPE}").job
    schedule = with_decay_in_steps(job.schedule, steps_per_epoch=4, steps=STEPS)

    optimizer = make_optimizer()
    if kind == "linear":
        decay = LinearLR(optimizer, 1.0, 0.0, total_iters=40)
    else:
        decay = CosineAnnealingLR(optimizer, 40, eta_min=1e-6)
    warmup = LinearLR(optimizer, 1 / 5, total_iters=5)
    scheduler = SequentialLR(optimizer, [warmup, decay], milestones=[5])

    assert compute_job_rates(job, schedule) == approx_reference_rates(scheduler)


def test_paddles_schedule_counts_from_one_and_rounds_nothing():
    job = script_job(PADDLE, "--warmup_ratio", "0.01").job
    rates = compute_job_rates(job)
    assert [*rates[:2], rates[-1]] == pytest.approx([9.7879e-5, 9.4848e-5, 1e-5], rel=1e-5)
    assert job.optimizer.decay_1d is False
    assert job.model.source == "gpt2-medium"
    assert job.parallel.engine == "mesh"

    with_warmup = script_job(PADDLE, "--warmup_steps", "4").job
    assert compute_job_rates(with_warmup)[:4] == pytest.approx([2.5e-5, 5e-5, 7.5e-5, 1e-4])
