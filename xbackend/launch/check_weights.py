"""What `xb check` finds in the weights that a job names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.components import locate
from xbackend.job.hub import read_json
from xbackend.job.model import ResolvedModel, weights_on_this_machine
from xbackend.job.review import CheckReport
from xbackend.job.stored import stored_weights
from xbackend.messages import collected_notes
from xbackend.spec.diffusion import RANDOM, TRANSFORMER, VAE, DiffusionSpec
from xbackend.spec.family import Config


def check_weights(model: ResolvedModel, report: CheckReport) -> None:
    """Those that are on this machine. Nothing large is downloaded."""
    spec = model.family
    if isinstance(spec, DiffusionSpec):
        readable = _readable_components(spec, model, report)
    else:
        readable = []
        with report.step():
            if model.pretrained and model.location and Path(model.location).is_absolute():
                stored_weights(Path(model.location))

    weights = weights_on_this_machine(model)
    has_adapter = model.lora is not None and model.lora.adapter is not None
    tables = spec.components if isinstance(spec, DiffusionSpec) else ["dtype", "torch_dtype"]
    # Only the libraries know a model's tensors and settings, and importing them takes seconds.
    if weights or readable or has_adapter or any(key in model.overrides for key in tables):
        _check_tensors(model, weights, readable, report)


def _readable_components(spec: DiffusionSpec, model: ResolvedModel, report: CheckReport) -> list[str]:
    """The frozen components whose weights are on this machine, and of the right kind."""
    readable = []
    weighted = [*[TRANSFORMER] * model.pretrained, VAE, *spec.text_encoders]
    for name in (*weighted, *(encoder.tokenizer for encoder in spec.text_encoders.values())):
        with report.step():
            if model.components.get(name) == RANDOM:
                continue
            path = locate(spec, name, model.components, weights=False)
            is_here = name in weighted and Path(model.components[name]).is_absolute()
            if is_here:
                stored_weights(path)
            if name != TRANSFORMER and name in weighted and (path / "config.json").is_file():
                _check_kind(spec, name, read_json(path / "config.json"))
            if is_here and name != TRANSFORMER:
                readable.append(name)
    return readable


def _check_tensors(model: ResolvedModel, weights: Path | None, components: list[str], report: CheckReport) -> None:
    from xbackend.modeling.loading import load_family, report_source

    family = None
    with _step(report):
        family = load_family(model, "fp32")
        report_source(model, family, weights)
    if family is None or not components:
        return

    from xbackend.diffusion.components import Components
    from xbackend.diffusion.family import DiffusionFamily

    assert isinstance(family.base, DiffusionFamily)
    for name in components:
        with _step(report):
            Components(model, family.base).check(name)


@contextlib.contextmanager
def _step(report: CheckReport) -> Iterator[None]:
    """What `xb train` would print as a warning is one here too."""
    with report.step(), collected_notes() as notes:
        yield
        for text in notes:
            report.add("warning", text.removeprefix("warning: "))


def _check_kind(spec: DiffusionSpec, name: str, config: Config) -> None:
    needed = spec.vae_class if name == VAE else spec.text_encoders[name].stock_class
    kind = str(config.get("model_type") or config.get("_class_name") or needed)
    if not needed.lower().startswith(kind.lower().partition("_")[0]):
        raise InputError(f"model.components.{name} is a {kind}, but {spec.name} needs a {needed}.")
