"""Steps that bring a pretrained model's non-weight files into a folder of assets.

`assets.py` uses them when a run starts, and `assets_format_1.py` when an older checkpoint is opened. `source` is a
folder or a hub name, and `folder` is the temporary folder in which the assets are collected.
"""

import contextlib
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from xbackend.checkpoint import side_files
from xbackend.checkpoint.side_files import CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, TOKENIZER_FILES
from xbackend.checkpoint.tokenizer_files import read_json_if_present, try_load_tokenizer, write_json
from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.hub import read_json
from xbackend.messages import note
from xbackend.spec.family import drop_paths_with_credentials

from . import special_tokens


def copy_tokenizer_files(origin: Path, folder: Path) -> None:
    """Copy a tokenizer's files and the config.json beside them from the local folder `origin`, minus hub tokens."""
    side_files.copy_files(origin, (*TOKENIZER_FILES, CONFIG), folder)
    _remove_hub_tokens(folder)


def _remove_hub_tokens(folder: Path) -> None:
    """Remove the hub tokens that a library has saved into a config. Files without one are not rewritten."""
    for name in (CONFIG, TOKENIZER_CONFIG):
        with contextlib.suppress(InputError):  # The file is absent, or no library can read it either.
            settings = read_json(folder / name)
            cleaned = drop_paths_with_credentials(settings)
            if cleaned != settings:
                write_json(folder / name, cleaned)


def remap_generation_config(source: str, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Convert the token ids in `folder`'s generation config from the source's own tokenizer to `tokenizer`.

    If `folder` has no generation config, the ids are taken from the source's config.json. For a hub model, this
    downloads that config and the source's tokenizer. If the source cannot be reached, nothing changes.
    """
    config_folder = _fetch_config_folder(source)
    if config_folder is None:
        return

    generation = read_generation_config(folder)
    if generation is None:
        generation = special_tokens.derive_generation_config(read_json_if_present(config_folder / CONFIG))

    remapped = special_tokens.remap_token_ids(generation, old=try_load_tokenizer(source), new=tokenizer)
    if remapped != generation:
        write_json(folder / GENERATION_CONFIG, remapped)


def _fetch_config_folder(source: str) -> Path | None:
    """Return the source's local folder, or None if it is unreachable. Of a hub model, only config.json is fetched."""
    return side_files.fetch_folder(source, patterns=())


def read_generation_config(folder: Path) -> DocumentTable | None:
    """Return the folder's generation config, or None if it has none that can be read."""
    if not (folder / GENERATION_CONFIG).is_file():
        return None
    try:
        return read_json(folder / GENERATION_CONFIG)
    except InputError:
        note(f"the source's {GENERATION_CONFIG} is no JSON object, so the model's config is used, as in transformers")
        return None
