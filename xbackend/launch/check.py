"""`xb check`: every check that `xb train` makes before launch, going on past each failure."""

import contextlib
import os
from dataclasses import replace

from xbackend.errors import InputError
from xbackend.hardware.table import Hardware
from xbackend.job.checks import settle_layout
from xbackend.job.diffusion_shapes import media_problems
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.job.model import ResolvedModel, resolve_model, resolve_model_offline, usual_model
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.review import CheckReport, review_layout
from xbackend.job.schema import Job
from xbackend.launch.check_corpora import check_corpora
from xbackend.launch.check_media import check_media
from xbackend.launch.check_weights import check_weights
from xbackend.launch.fitting import MISGIVINGS, fit_warnings, hardware_for, with_chosen_layout
from xbackend.rundir.carried import with_carried_settings
from xbackend.runplan import try_optimizer
from xbackend.spec.backend import BackendSpec
from xbackend.spec.diffusion import VAE, DiffusionSpec
from xbackend.spec.registry import load_object


def check_job(file: JobFile, report: CheckReport, spec: BackendSpec | None) -> None:
    """What is unsettled has been reported, and is not looked for. `spec` is the platform to run on, if one is known."""
    report.file, model, standing = file, None, {key for key, reason in file.job.unsettled.items() if reason}
    os.environ.update(file.job.env)  # It may say where the caches are.
    with report.step():
        file, _ = with_carried_settings(file)
    if not standing & {"model.source", "model.family"}:
        with report.step():
            model = resolve_model(file)
    if model:
        check_weights(model, report)
        if isinstance(model.family, DiffusionSpec) and file.job.export and file.job.export.format == "comfyui":
            with report.step():
                model.family.comfyui_name("")
        # Only the libraries know these names, and importing them takes seconds.
        if (model.lora and model.lora.targets) or VAE in file.job.model.config:
            with report.step():
                load_object("xbackend.modeling.loading:load_family")(model, file.job.train.precision)
    elif "model.family" not in standing:
        model = _stand_in(file, report)
    sizes = model.sizes if model else None
    if model:
        with report.step():
            file = with_chosen_layout(file, spec, is_toy=spec is None)
    if (job := review_layout(file, sizes, report)) and reason_for_unsharded_state(job):
        with report.step():
            try_optimizer(None, job)
    if job and model:
        with report.step():
            _check_fit(file, job, model, hardware_for(file, spec), report)
    if any(key.startswith("data.") for key in standing):
        return
    with report.step():
        if model and model.sizes.diffusion is None:
            check_corpora(file, model, report)
        elif model and model.sizes.diffusion and not any(media_problems(file.job, sizes)):
            check_media(file, model, model.sizes.diffusion, job.global_batch_size if job else None, report)


def _check_fit(file: JobFile, job: Job, model: ResolvedModel, hardware: Hardware | None, report: CheckReport) -> None:
    if hardware and not hardware.is_memory_shared and file.job.cluster.devices_per_node is None:
        job = settle_layout(file.job, model.sizes, hardware.devices_per_node, warn=False)
    model = replace(model, lora=model.lora or resolve_lora(file))
    for text in fit_warnings(job, model, hardware, lambda *given: load_object(MISGIVINGS)(None, *given)):
        report.add("warning", text)


def _stand_in(file: JobFile, report: CheckReport) -> ResolvedModel | None:
    """The data can be checked without the model's files, against what such a model usually is."""
    with contextlib.suppress(InputError):
        if model := resolve_model_offline(file):
            return model
    with contextlib.suppress(InputError):
        if usual := usual_model(file):
            report.add("note", f"checking the rest against the preset {usual[0]}")
            return usual[1]
    return None
