"""What `xb check` finds in the weights that a job names."""

from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.components import locate
from xbackend.job.hub import read_json
from xbackend.job.model import ResolvedModel
from xbackend.job.review import Report
from xbackend.job.stored import stored_weights
from xbackend.spec.family import Config
from xbackend.spec.media import RANDOM, TRANSFORMER, VAE, MediaSpec


def check_weights(model: ResolvedModel, report: Report) -> None:
    """Those that are on this machine. Nothing large is downloaded."""
    spec = model.family
    if not isinstance(spec, MediaSpec):
        with report.step():
            if model.pretrained and model.location and Path(model.location).is_absolute():
                stored_weights(Path(model.location))
        return
    weighted = [*[TRANSFORMER] * model.pretrained, VAE, *spec.text_encoders]
    for name in (*weighted, *(encoder.tokenizer for encoder in spec.text_encoders.values())):
        with report.step():
            if model.components.get(name) != RANDOM:
                path = locate(spec, name, model.components, weights=False)
                if name in weighted and Path(model.components[name]).is_absolute():
                    stored_weights(path)
                if name != TRANSFORMER and name in weighted and (path / "config.json").is_file():
                    _check_kind(spec, name, read_json(path / "config.json"))


def _check_kind(spec: MediaSpec, name: str, config: Config) -> None:
    needed = spec.vae_class if name == VAE else spec.text_encoders[name].stock_class
    kind = str(config.get("model_type") or config.get("_class_name") or needed)
    if not needed.lower().startswith(kind.lower().partition("_")[0]):
        raise InputError(f"model.components.{name} is a {kind}, but {spec.name} needs a {needed}.")
