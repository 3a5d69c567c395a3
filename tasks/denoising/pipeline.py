"""Writes everything in an exported diffusers pipeline except its transformer.

That is the frozen components, the licence, and the index `model_index.json`, which gives each component's class. They
come from `model.source`, the pretrained pipeline that the run started from, unless `model.components` overrides them.
"""

import os
import shutil
from pathlib import Path

import diffusers
import transformers

from xbackend.checkpoint import side_files
from xbackend.checkpoint.side_files import CONFIG, LICENCE_FILES, TOKENIZER_FILES
from xbackend.checkpoint.tokenizer_files import (
    GENERIC_CLASS,
    class_name,
    ensure_tokenizer_loads_as,
    read_json_if_present,
    save_portable,
    write_json,
)
from xbackend.diffusion.components import Components
from xbackend.diffusion.family import DiffusionFamily
from xbackend.files.documents import DocumentTable
from xbackend.job.components import MODEL_INDEX, fetch_component
from xbackend.job.hub import fetch
from xbackend.job.model import ResolvedModel
from xbackend.libraries.portable_config import write_portable_config
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, VAE

#: The extensions of the files in a component's folder that no export needs.
_UNNEEDED_EXTENSIONS = (".bin", ".bin.index.json", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf", ".md")
#: The extensions of the files to download for a component that training does not use.
_DOWNLOADED_EXTENSIONS = ("json", "txt", "model", "safetensors")


def write_frozen_components(model: ResolvedModel, family: DiffusionFamily, folder: Path) -> None:
    """Write the VAE, the scheduler, the text encoders, the tokenizers and the licence into `folder`.

    If diffusers has a pipeline class for the model (`family.pipeline`), the index is written too. It lists each
    component as `[library, class]`.
    """
    spec = family.spec
    source_index = _copy_licence_and_read_index(model.source, folder)

    index: DocumentTable = {"_class_name": family.pipeline, "_diffusers_version": diffusers.__version__}
    transformer_class = next(iter(spec.model_types))
    index[TRANSFORMER] = ["diffusers", transformer_class]

    vae_folder = folder / spec.folders_of(VAE)[0]
    Components(model, family).load_unmodified_vae().save_pretrained(vae_folder)
    index[VAE] = ["diffusers", spec.vae_class]

    if spec.has_scheduler:
        scheduler_class = _write_scheduler(model, folder / SCHEDULER)
        index[SCHEDULER] = ["diffusers", scheduler_class]

    for encoder_name, encoder in spec.text_encoders.items():
        _write_text_encoder(model, family, name=encoder_name, target=folder / encoder_name)
        index[encoder_name] = ["transformers", encoder.stock_class]

        tokenizer_name = encoder.tokenizer
        tokenizer_class = _write_tokenizer(model, family, name=tokenizer_name, target=folder / tokenizer_name)
        is_from_source = model.components.get(tokenizer_name) == model.source
        if is_from_source and _is_component(source_index, tokenizer_name):
            index[tokenizer_name] = source_index[tokenizer_name]
        else:
            index[tokenizer_name] = ["transformers", tokenizer_class]

    if family.pipeline is None:
        return
    if model.source and source_index.get("_class_name") == family.pipeline:
        index |= _copy_unused_components(model.source, folder, source_index=source_index, written=index)
    write_json(folder / MODEL_INDEX, index)


def _copy_licence_and_read_index(source: str | None, folder: Path) -> DocumentTable:
    """Copy the source's licence files into `folder`. Return the source's index, which is empty if there is none."""
    if not source:
        return {}
    origin = side_files.fetch_folder(source, (MODEL_INDEX, *LICENCE_FILES))
    if origin is None:
        return {}

    side_files.copy_files(origin, LICENCE_FILES, folder)
    return read_json_if_present(origin / MODEL_INDEX)


def _write_scheduler(model: ResolvedModel, target: Path) -> str:
    """Write the scheduler's config, and return the name of its diffusers class."""
    config = dict(model.config[SCHEDULER])
    name: str = config["_class_name"]
    scheduler = getattr(diffusers, name).from_config(config)
    scheduler.save_pretrained(target)
    return name


def _write_text_encoder(model: ResolvedModel, family: DiffusionFamily, *, name: str, target: Path) -> None:
    """Link or copy the text encoder `name` to `target`.

    Its config is rewritten if the job overrides it, or if the encoder is random or a single file.
    """
    with Components(model, family).open_encoder_folder(name) as origin:
        _link_or_copy_files(origin, target)

    is_random = model.components.get(name) == RANDOM
    is_published_folder = not is_random and fetch_component(family.spec, name, model.components).is_dir()
    overrides = model.config.get(name, {})
    if is_published_folder and not overrides:
        return

    stock_class = getattr(transformers, family.spec.text_encoders[name].stock_class)
    config = stock_class.config_class.from_pretrained(target, **overrides)
    write_portable_config(config, target)


def _write_tokenizer(model: ResolvedModel, family: DiffusionFamily, *, name: str, target: Path) -> str:
    """Write the tokenizer `name`, and return the name of the transformers class that loads it."""
    tokenizer = Components(model, family).load_tokenizer(name)
    if model.components.get(name) == RANDOM:
        save_portable(tokenizer, target)
        return GENERIC_CLASS

    origin = fetch_component(family.spec, name, model.components, weights=False)
    side_files.copy_files(origin, TOKENIZER_FILES, target)
    # A config.json beside the original can have decided the tokenizer's class, and the copy has none.
    if (origin / CONFIG).is_file():
        ensure_tokenizer_loads_as(target, tokenizer)

    # In transformers 4, only a class with the suffix "Fast" reads tokenizer.json. Version 5 takes either name.
    loader = class_name(tokenizer)
    if (target / "tokenizer.json").is_file() and not loader.endswith("Fast"):
        return f"{loader}Fast"
    return loader


def _copy_unused_components(
    source: str, folder: Path, *, source_index: DocumentTable, written: DocumentTable
) -> DocumentTable:
    """Copy the source's components that are not in the index `written`, and return the missing index entries.

    These are the settings and components that training does not use, such as an image encoder. A component that has
    no folder in the source is left out.
    """
    extra_entries = {}
    for name, entry in source_index.items():
        if name in written or name.startswith("_"):
            continue
        if _is_component(source_index, name):
            patterns = [f"{name}/*.{extension}" for extension in _DOWNLOADED_EXTENSIONS]
            origin = fetch("model.source", source, *patterns) / name
            if not origin.is_dir():
                continue
            _link_or_copy_files(origin, folder / name)
        extra_entries[name] = entry
    return extra_entries


def _is_component(index: DocumentTable, name: str) -> bool:
    """Return whether the index gives `name` as `[library, class]`. An absent component has two nulls there."""
    # The name is used as a folder name, so reject anything like `../x`.
    if not name.isidentifier():
        return False
    entry = index.get(name)
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)


def _link_or_copy_files(source: Path, target: Path) -> None:
    """Make `target`, with the needed files of a component's folder.

    Weights are hard-linked where the file system allows, since every export of a run has the same ones.
    """
    target.mkdir()
    for file in source.glob("[!.]*"):
        if not file.is_file() or file.name.endswith(_UNNEEDED_EXTENSIONS):
            continue
        if file.suffix == ".safetensors":
            _link_or_copy(file, target / file.name)
        else:
            shutil.copyfile(file, target / file.name)


def _link_or_copy(file: Path, target: Path) -> None:
    try:
        os.link(file.resolve(), target)
    except OSError:
        shutil.copyfile(file, target)
