"""`xb check`: run the checks that `xb train` makes before launch, and report every failure instead of the first.

Each check runs inside `report.step()`, which records an InputError as a finding and continues.
"""

import contextlib
from dataclasses import replace

from xbackend.data.reader import load_reader
from xbackend.errors import InputError
from xbackend.job.checks import resolve_layout
from xbackend.job.file import JobFile
from xbackend.job.hub import is_local
from xbackend.job.lora import resolve_lora
from xbackend.job.model import (
    ResolvedModel,
    fetch_weights,
    find_local_weights,
    guess_preset_model,
    resolve_model,
    resolve_model_offline,
)
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.review import CheckReport, review_layout
from xbackend.job.schema import Job
from xbackend.job.stored import stored_weights
from xbackend.launch.environment import export_job_variables
from xbackend.launch.fitting import find_target_hardware, resolve_auto_keys
from xbackend.launch.memory_advice import find_memory_warnings
from xbackend.launch.proof import require_proof
from xbackend.launch.resolve import CHECK_TRAINED_PARAMETERS, trains_chosen_parameters, try_optimizer
from xbackend.rundir.inherited import with_inherited_settings
from xbackend.spec.backend import BackendSpec
from xbackend.spec.registry import load_object


def check_job(file: JobFile, report: CheckReport, platform: BackendSpec | None) -> None:
    """Check the job's model, weights, layout and data, and add the findings to `report`.

    The caller has already reported the keys in `[unsettled]`, which `xb import` could not translate, so checks that
    depend on them are skipped. `platform` is the platform that the job will run on, or None if that is unknown. As a
    side effect, the job's `[env]` is set in this process.
    """
    # The report looks up the lines of keys in this file. The steps below change the job's values, but not those lines.
    report.file = file
    unsettled = file.job.unsettled_keys

    with report.step():
        # The job's variables can say where the caches are, so they are set before anything is read.
        export_job_variables(file.job)
        # A job that resumes a run keeps that run's batch size and defaults.
        file, _ = with_inherited_settings(file)

    model = None
    if "model.source" not in unsettled and "model.family" not in unsettled:
        with report.step():
            model = resolve_model(file)
    if model:
        _check_model_files(file, model, report)
    elif "model.family" not in unsettled:
        model = _find_substitute_model(file, report)

    if model is None:
        _check_layout(file, model=None, platform=platform, report=report)
        return

    with report.step():
        # A job may be checked on a laptop, so an unknown platform is no error. As for a toy run, the keys that are
        # "auto" are then planned for `cluster.hardware`, or keep their defaults if the job does not set it.
        is_platform_unknown = platform is None
        file = resolve_auto_keys(file, platform, is_toy=is_platform_unknown, model=model)
    job = _check_layout(file, model, platform, report)

    if not any(key.startswith("data.") for key in unsettled):
        global_batch_size = job.global_batch_size if job else None
        with report.step():
            load_reader(model).check(file, model, global_batch_size, report)


def _find_substitute_model(file: JobFile, report: CheckReport) -> ResolvedModel | None:
    """Return a substitute for a model that could not be resolved, so that the layout and data can still be checked.

    The substitute is the model's own config if that is on this machine, or else a built-in one that fits its name.
    Returns None if there is neither.
    """
    with contextlib.suppress(InputError):
        model = resolve_model_offline(file)
        if model:
            return model

    with contextlib.suppress(InputError):
        guessed = guess_preset_model(file)
        if guessed:
            report.add("note", f"checking the rest against the preset {guessed.preset}")
            return guessed.model
    return None


def _check_model_files(file: JobFile, model: ResolvedModel, report: CheckReport) -> None:
    """Check those of the model's files that are on this machine. No weights are downloaded."""
    with report.step():
        _require_readable_weights(model)
    with report.step(notes_are_warnings=True):
        for text in _compare_weights_with_model(model):
            report.add("note", text)
    weights = find_local_weights(model)
    if weights:
        with report.step():
            for text in load_reader(model).find_weight_warnings(file, model, weights):
                report.add("warning", text)
    with report.step():
        # The task checks any other models that it needs, such as a diffusion model's VAE and text encoders.
        load_reader(model).check_models(file, model, report)


def _require_readable_weights(model: ResolvedModel) -> None:
    """Raise InputError if the model starts from a local path whose weights are missing, damaged or quantized."""
    if not model.pretrained or not model.location or not is_local(model.location):
        return
    # For a local path, `fetch_weights` only finds the weights inside it.
    path = fetch_weights(model.family, model.location)
    # Listing the tensors validates the files' headers. The list itself is not needed.
    stored_weights(path)


def _compare_weights_with_model(model: ResolvedModel) -> list[str]:
    """Build the model without values, and compare it with the stored tensors, if those are on this machine.

    Unused files and tensors are reported with `note()`. Returns notes about what trains and what does not. Raises
    InputError for a missing tensor.
    """
    weights = find_local_weights(model)
    if weights is None and not _needs_model_library(model):
        return []

    # This import loads torch and takes seconds, so it happens only if there is something to check.
    from xbackend.modeling.loading import list_source_notes, load_family, print_source_warnings

    # The tensors' names and shapes are the same in every precision.
    family = load_family(model, precision="fp32")
    print_source_warnings(model, family, weights)
    return list_source_notes(model, family, weights)


def _needs_model_library(model: ResolvedModel) -> bool:
    """Return whether the job names layers or settings that can be checked only with transformers or diffusers."""
    if model.lora and (model.lora.adapter or model.lora.targets or model.sizes.experts):
        return True
    return any(key in model.overrides for key in ("dtype", "torch_dtype", *model.family.components))


def _check_layout(
    file: JobFile, model: ResolvedModel | None, platform: BackendSpec | None, report: CheckReport
) -> Job | None:
    """Check the devices, the batch size, the optimizer and the memory use.

    Returns the job with its engine, devices and batch size filled in, or None if the layout is invalid.
    """
    job = review_layout(file, model.sizes if model else None, report)
    if job is None:
        return None

    if reason_for_unsharded_state(job):
        with report.step():
            try_optimizer(rank_info=None, job=job)
    if model:
        with report.step():
            if trains_chosen_parameters(job, model):
                _run_in_this_process(CHECK_TRAINED_PARAMETERS, job, model)
            require_proof(job, model)
            for text in _estimate_memory_warnings(file, job, model, platform):
                report.add("warning", text)
    return job


def _estimate_memory_warnings(file: JobFile, job: Job, model: ResolvedModel, platform: BackendSpec | None) -> list[str]:
    """Return the planner's warnings if `job` may not fit in device memory.

    If the job file sets no device count, the estimate assumes one full node of the target accelerator.
    """
    hardware = find_target_hardware(file, platform)
    if hardware and not hardware.is_memory_shared and file.job.cluster.devices_per_node is None:
        job = resolve_layout(file.job, model.sizes, hardware.devices_per_node, warn=False)

    model = replace(model, lora=model.lora or resolve_lora(file))
    return find_memory_warnings(job, model, hardware, _run_in_this_process)


def _run_in_this_process(function: str, *arguments: object) -> object:
    """Call a worker's `module:function` directly, without rank info. Unlike `xb train`, this command may load torch."""
    rank_info = None
    return load_object(function)(rank_info, *arguments)
