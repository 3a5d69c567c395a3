"""Checks the components of a diffusion model (transformer, VAE, text encoders, tokenizers) without loading them.

Inside `with report.step():`, an InputError is recorded as a finding of `xb check`, and checking continues after the
block.
"""

from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.components import fetch_component
from xbackend.job.hub import read_json
from xbackend.job.model import ResolvedModel
from xbackend.job.review import CheckReport
from xbackend.job.schema import Job
from xbackend.job.stored import component_weights
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, VAE, DiffusionSpec


def require_sampling_and_export_components(job: Job, model: ResolvedModel) -> None:
    """Raise InputError now if a component is missing that the run will need to decode a sample or to export.

    A full cache lets a run train without its encoders, so it would otherwise fail only at its end.
    """
    spec = _get_spec(model)
    _require_export_format(job, spec)

    needed_by: dict[str, str] = {}
    if job.sample.prompts:
        needed_by[VAE] = "sample.prompts"
    if job.export and not job.lora:
        for name in spec.components:
            if name not in (TRANSFORMER, SCHEDULER):
                needed_by[name] = "[export]"

    for name, key in needed_by.items():
        if model.components.get(name) == RANDOM:
            continue
        try:
            fetch_component(spec, name, model.components)
        except InputError as error:
            raise InputError(f"{key} needs the {name}: {error}") from None


def check_components(job: Job, model: ResolvedModel, report: CheckReport) -> None:
    """Report each component that is missing, is of the wrong kind, or lacks tensors. No weights are fetched."""
    spec = _get_spec(model)
    with report.step():
        _require_export_format(job, spec)

    if model.pretrained:
        with report.step():
            _locate_and_validate(model, TRANSFORMER)

    local_names = []
    for name in (VAE, *spec.text_encoders):
        if model.components.get(name) == RANDOM:
            continue
        with report.step():
            _require_expected_class(model, name, _locate_and_validate(model, name))
            if _is_local(model, name):
                local_names.append(name)

    for encoder in spec.text_encoders.values():
        if model.components.get(encoder.tokenizer) != RANDOM:
            with report.step():
                fetch_component(spec, encoder.tokenizer, model.components, weights=False)

    if local_names:
        _check_tensors(model, local_names, report)


def _get_spec(model: ResolvedModel) -> DiffusionSpec:
    assert isinstance(model.family, DiffusionSpec)
    return model.family


def _require_export_format(job: Job, spec: DiffusionSpec) -> None:
    """Raise InputError if the job exports for ComfyUI, but the model has no ComfyUI format."""
    if job.export and job.export.format == "comfyui":
        spec.comfyui_name("")  # Raises for any layer name if the format is not supported.


def _is_local(model: ResolvedModel, name: str) -> bool:
    """Return whether the component is a local path. Those are absolute, and anything else is a hub name."""
    return Path(model.components[name]).is_absolute()


def _locate_and_validate(model: ResolvedModel, name: str) -> Path:
    """Return the component's folder or file. Raises InputError if it is missing, or if local weights are damaged."""
    path = fetch_component(_get_spec(model), name, model.components, weights=False)
    if _is_local(model, name):
        component_weights(path)
    return path


def _require_expected_class(model: ResolvedModel, name: str, path: Path) -> None:
    """Raise InputError if the `config.json` at `path` describes a different class than the component `name` needs."""
    config_file = path / "config.json"
    if not config_file.is_file():
        return

    spec = _get_spec(model)
    needed_class = spec.vae_class if name == VAE else spec.text_encoders[name].stock_class
    config = read_json(config_file)
    model_type = str(config.get("model_type") or config.get("_class_name") or needed_class)

    # A class's name begins with the first word of its model type: CLIPTextModel has the type clip_text_model.
    first_word = model_type.lower().partition("_")[0]
    if not needed_class.lower().startswith(first_word):
        raise InputError(f"model.components.{name} is a {model_type}, but {spec.name} needs a {needed_class}.")


def _check_tensors(model: ResolvedModel, names: list[str], report: CheckReport) -> None:
    """Report missing and unused tensors in the components `names`, by comparing file headers with their classes."""
    # These imports take seconds, so they happen only if there are local weights to check.
    from xbackend.diffusion.components import Components
    from xbackend.diffusion.family import DiffusionFamily
    from xbackend.task import load_task

    with report.step():
        family = load_task(model).load_family("fp32")
        assert isinstance(family, DiffusionFamily)
        for name in names:
            with report.step(notes_are_warnings=True):
                Components(model, family).check(name)
