"""`xb check`: every check that `xb train` makes before launch, going on past each failure."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from xbackend.data.reader import load_reader
from xbackend.errors import InputError
from xbackend.job.checks import settle_layout, unsettled_keys
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.job.model import (
    ResolvedModel,
    fetch_weights,
    preset_standing_in,
    resolve_model,
    resolve_model_offline,
    weights_on_this_machine,
)
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.review import CheckReport, review_layout
from xbackend.job.schema import Job
from xbackend.job.stored import stored_weights
from xbackend.launch.fitting import ESTIMATE_WORKER, fit_warnings, hardware_for, with_chosen_layout
from xbackend.launch.resolve import try_optimizer
from xbackend.rundir.carried import with_carried_settings
from xbackend.spec.backend import BackendSpec
from xbackend.spec.registry import load_object


def check_job(file: JobFile, report: CheckReport, platform: BackendSpec | None) -> None:
    """Add to `report` all that is wrong with the job's model, layout and data.

    The caller has reported the keys that an import left unsettled, so nothing that depends on them is looked for.
    `platform` is the one that the job will run on, if that is known.
    """
    report.file = file
    unsettled = unsettled_keys(file.job)
    # The job's variables can say where the caches are.
    os.environ.update(file.job.env)
    with report.step():
        file, _ = with_carried_settings(file)

    model = None
    if "model.source" not in unsettled and "model.family" not in unsettled:
        with report.step():
            model = resolve_model(file)
    if model:
        _check_weights(file, model, report)
    elif "model.family" not in unsettled:
        model = _substitute_model(file, report)

    if model is None:
        _check_layout(file, None, platform, report)
        return

    with report.step():
        file = with_chosen_layout(file, platform, is_toy=platform is None, model=model)
    job = _check_layout(file, model, platform, report)

    if not any(key.startswith("data.") for key in unsettled):
        global_batch_size = job.global_batch_size if job else None
        with report.step():
            load_reader(model).check(file, model, global_batch_size, report)


def _substitute_model(file: JobFile, report: CheckReport) -> ResolvedModel | None:
    """Where the model cannot be resolved, find a config to check the layout and the data against.

    That is the model's own if it is on this machine, and else the preset that its name points to.
    """
    with contextlib.suppress(InputError):
        model = resolve_model_offline(file)
        if model:
            return model

    with contextlib.suppress(InputError):
        usual = preset_standing_in(file)
        if usual:
            preset, model = usual
            report.add("note", f"checking the rest against the preset {preset}")
            return model
    return None


def _check_weights(file: JobFile, model: ResolvedModel, report: CheckReport) -> None:
    """Check the headers of the weights that are on this machine. Nothing large is downloaded."""
    if model.pretrained and model.location and Path(model.location).is_absolute():
        with report.step():
            stored_weights(fetch_weights(model.family, model.location))

    weights = weights_on_this_machine(model)
    if weights or _needs_the_library(model):
        # These imports take seconds, which a job with nothing for them to check is spared.
        from xbackend.modeling.loading import load_family, report_source

        with report.step(notes_are_warnings=True):
            report_source(model, load_family(model, "fp32"), weights)

    with report.step():
        load_reader(model).check_models(file, model, report)


def _needs_the_library(model: ResolvedModel) -> bool:
    """Return whether the job names layers or settings that only the model's own library knows."""
    if model.lora and (model.lora.adapter or model.lora.targets):
        return True
    return any(key in model.overrides for key in ("dtype", "torch_dtype", *model.family.components))


def _check_layout(
    file: JobFile, model: ResolvedModel | None, platform: BackendSpec | None, report: CheckReport
) -> Job | None:
    """Check the devices, the batch, the optimizer and the memory. Return the settled job, if its layout can run."""
    job = review_layout(file, model.sizes if model else None, report)
    if job is None:
        return None

    if reason_for_unsharded_state(job):
        with report.step():
            try_optimizer(None, job)
    if model:
        with report.step():
            for text in _memory_warnings(file, job, model, platform):
                report.add("warning", text)
    return job


def _memory_warnings(file: JobFile, job: Job, model: ResolvedModel, platform: BackendSpec | None) -> list[str]:
    """Ask the planner whether the settled `job` fits. One that states no device count takes a whole node."""
    hardware = hardware_for(file, platform)
    if hardware and not hardware.is_memory_shared and file.job.cluster.devices_per_node is None:
        job = settle_layout(file.job, model.sizes, hardware.devices_per_node, warn=False)

    def estimate(*arguments: object) -> list[str]:
        warnings: list[str] = load_object(ESTIMATE_WORKER)(None, *arguments)
        return warnings

    model = replace(model, lora=model.lora or resolve_lora(file))
    return fit_warnings(job, model, hardware, estimate)
