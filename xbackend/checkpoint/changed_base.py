"""Finding out whether a LoRA run's `model.config` has made its base another model than the source is."""

from xbackend.checkpoint.side_files import CONFIG, folder_with
from xbackend.job.components import stored_config
from xbackend.job.hub import read_json
from xbackend.job.model import ResolvedModel
from xbackend.spec.diffusion import TRANSFORMER, DiffusionSpec
from xbackend.spec.family import Config


def changes_the_base(model: ResolvedModel, overrides: Config) -> bool:
    """Whether the adapter would compute something else on its source than it did in training."""
    spec = model.family
    overrides = {key: value for key, value in overrides.items() if key not in spec.components}
    if not overrides or not model.pretrained:
        return False
    source = _source_config(model)
    if source is None:
        return any(_may_matter(model, key) for key in overrides)
    merge = spec.merge_as_format_1 if model.format_1 else spec.merge
    return spec.base_identity(merge(source, overrides)) != spec.base_identity(merge(source, {}))


def _source_config(model: ResolvedModel) -> Config | None:
    """None if the source has none, or is out of reach."""
    location = str(model.location)
    if isinstance(model.family, DiffusionSpec):
        return stored_config(model.family, TRANSFORMER, location, download=False)
    folder = folder_with(location, ())
    if folder is None or not (folder / CONFIG).is_file():
        return None
    return read_json(folder / CONFIG)


def _may_matter(model: ResolvedModel, key: str) -> bool:
    identity = model.family.base_identity(model.config)
    # A key that the merged config lacks is another spelling of one that it has.
    if key in identity or key not in model.config:
        return True
    without_key = {name: value for name, value in model.config.items() if name != key}
    return key not in model.family.identity(model.config) and model.family.base_identity(without_key) != identity
