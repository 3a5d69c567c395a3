"""Exports a trained diffusion transformer, alone or as part of a complete diffusers pipeline folder."""

from pathlib import Path

from xbackend.checkpoint.model_export import ModelExport
from xbackend.checkpoint.side_files import CONFIG
from xbackend.checkpoint.tokenizer_files import write_json
from xbackend.diffusion.family import DiffusionFamily
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import sample_shape, shape_choices
from xbackend.job.diffusion_tables import DiffusionData, GenerationSettings
from xbackend.job.hub import read_json
from xbackend.job.stored import DIFFUSERS_STEM
from xbackend.rundir.manifest import Checkpoint
from xbackend.spec.diffusion import TRANSFORMER

from .pipeline import write_frozen_components


def write_transformer(export: ModelExport, family: DiffusionFamily, folder: Path) -> None:
    """Write the transformer's config and weights, as diffusers' `from_pretrained` loads them."""
    export.write_config(folder)
    _raise_size_limits(export.checkpoint, family, folder / CONFIG)
    export.write_weights(folder, stem=DIFFUSERS_STEM)


def write_pipeline(export: ModelExport, family: DiffusionFamily, folder: Path) -> None:
    """Write the transformer together with the VAE, text encoders and scheduler of the pretrained pipeline."""
    model = export.model.resolved
    try:
        write_frozen_components(model, family, folder)
    except InputError as error:
        raise InputError(
            f"{error} Pass the source's new location with --base, or export the transformer alone with --bare."
        ) from None
    write_transformer(export, family, folder / _choose_transformer_folder(family, Path(model.location or "")))


def _choose_transformer_folder(family: DiffusionFamily, source: Path) -> str:
    """Return the transformer's folder name in the pretrained pipeline at `source`, which may identify a variant."""
    names = family.spec.folders_of(TRANSFORMER)
    for name in names:
        if source.name == name or (source / name).is_dir():
            return name
    return names[0]


def _raise_size_limits(checkpoint: Checkpoint, family: DiffusionFamily, config_file: Path) -> None:
    """Raise the size limits in `config_file` to the largest width and height that the run trained or sampled at.

    Some diffusers pipelines refuse sizes above those in the transformer's config. For other models, `max_pipeline_size`
    is None and the file is not changed.
    """
    if family.rules.max_pipeline_size is None:
        return

    job = checkpoint.manifest.job
    bucket_keys = {key: job["data"][key] for key in ("sizes", "resolutions", "aspect_ratios")}
    data = DiffusionData.model_validate(bucket_keys)
    generation = GenerationSettings(size=job["sample"]["size"])
    shapes = [*shape_choices(data, family.rules), sample_shape(generation, data, family.rules)]

    width = max(shape.width for shape in shapes)
    height = max(shape.height for shape in shapes)
    changes = family.spec.config_for_size(family.config, width, height)
    if changes:
        write_json(config_file, {**read_json(config_file), **changes})
