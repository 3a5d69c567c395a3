"""Writing all that a diffusion model's published folder has around its transformer."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import diffusers
import transformers

from xbackend.checkpoint import side_files
from xbackend.checkpoint.side_files import CONFIG, LICENCE_FILES, TOKENIZER_FILES
from xbackend.checkpoint.tokenizer_files import GENERIC_CLASS, class_name, make_read_as, save_portable, write_json
from xbackend.diffusion.components import Components
from xbackend.diffusion.family import DiffusionFamily
from xbackend.job.components import MODEL_INDEX, locate
from xbackend.job.hub import fetch, read_json
from xbackend.job.model import ResolvedModel
from xbackend.libraries.portable_config import write_portable_config
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, VAE

#: Files of a component's folder that no export needs.
_OTHER_FORMATS = (".bin", ".bin.index.json", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf", ".md")


def write_frozen_components(model: ResolvedModel, family: DiffusionFamily, folder: Path) -> None:
    spec = family.spec
    components = Components(model, family)
    source = side_files.folder_with(model.source, (MODEL_INDEX, *LICENCE_FILES)) if model.source else None
    source_index = {}
    if source:
        side_files.copy_files(source, LICENCE_FILES, folder)
        if (source / MODEL_INDEX).is_file():
            source_index = read_json(source / MODEL_INDEX)

    index: dict[str, Any] = {"_class_name": family.pipeline, "_diffusers_version": diffusers.__version__}
    index[TRANSFORMER] = ["diffusers", next(iter(spec.model_types))]
    index[VAE] = ["diffusers", spec.vae_class]
    components.stock_vae().save_pretrained(folder / spec.folders_of(VAE)[0])
    if spec.has_scheduler:
        scheduler = dict(model.config[SCHEDULER])
        getattr(diffusers, scheduler["_class_name"]).from_config(scheduler).save_pretrained(folder / SCHEDULER)
        index[SCHEDULER] = ["diffusers", scheduler["_class_name"]]
    for name, encoder in spec.text_encoders.items():
        _write_text_encoder(model, family, name, folder / name)
        index[name] = ["transformers", encoder.stock_class]
        tokenizer_class = _write_tokenizer(model, family, encoder.tokenizer, folder / encoder.tokenizer)
        index[encoder.tokenizer] = ["transformers", tokenizer_class]
        if model.components.get(encoder.tokenizer) == model.source and _is_component(source_index, encoder.tokenizer):
            index[encoder.tokenizer] = source_index[encoder.tokenizer]
    if family.pipeline is None:
        return
    if model.source and source_index.get("_class_name") == family.pipeline:
        index |= _carry_other_entries(model.source, source_index, index, folder)
    write_json(folder / MODEL_INDEX, index)


def _write_text_encoder(model: ResolvedModel, family: DiffusionFamily, name: str, target: Path) -> None:
    with Components(model, family).encoder_folder(name) as origin:
        _share_files(origin, target)
    is_published = model.components.get(name) != RANDOM and locate(family.spec, name, model.components).is_dir()
    overrides = model.config.get(name, {})
    if is_published and not overrides:
        return
    stock_class = getattr(transformers, family.spec.text_encoders[name].stock_class)
    write_portable_config(stock_class.config_class.from_pretrained(target, **overrides), target)


def _write_tokenizer(model: ResolvedModel, family: DiffusionFamily, name: str, target: Path) -> str:
    """Returns the name of the class that loads it."""
    tokenizer = Components(model, family).tokenizer(name)
    if model.components.get(name) == RANDOM:
        save_portable(tokenizer, target)
        return GENERIC_CLASS
    origin = locate(family.spec, name, model.components, weights=False)
    side_files.copy_files(origin, TOKENIZER_FILES, target)
    if (origin / CONFIG).is_file():
        make_read_as(target, tokenizer)
    loader = class_name(tokenizer)
    # In transformers 4, only a class with this ending reads tokenizer.json. Version 5 takes either name.
    if (target / "tokenizer.json").is_file() and not loader.endswith("Fast"):
        return f"{loader}Fast"
    return loader


def _carry_other_entries(
    source: str, source_index: dict[str, Any], written: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """The settings and components of the source's pipeline that training does not use, such as an image encoder."""
    others = {key: value for key, value in source_index.items() if key not in written and not key.startswith("_")}
    for name in list(others):
        if _is_component(others, name):
            patterns = (f"{name}/*.{ending}" for ending in ("json", "txt", "model", "safetensors"))
            origin = fetch("model.source", source, *patterns) / name
            if origin.is_dir():
                _share_files(origin, folder / name)
            else:
                del others[name]
    return others


def _is_component(index: dict[str, Any], name: str) -> bool:
    """An index gives a component's library and class, or two nulls for one that the pipeline goes without."""
    entry = index.get(name)
    return name.isidentifier() and isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)


def _share_files(source: Path, target: Path) -> None:
    """Weights are linked where the file system allows, since every export of a run has the same ones."""
    target.mkdir()
    for file in source.glob("[!.]*"):
        if file.is_file() and not file.name.endswith(_OTHER_FORMATS):
            with contextlib.suppress(OSError):
                if file.suffix == ".safetensors":
                    os.link(file.resolve(), target / file.name)
                    continue
            shutil.copyfile(file, target / file.name)
