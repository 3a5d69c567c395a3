"""Copy a language model's "assets" from its source into checkpoints, and from checkpoints into exports.

The assets are the tokenizer's files and the source's other non-weight ("side") files, such as its generation config and
its licence. The config.json beside the tokenizer is included, because transformers chooses the tokenizer's class by it.
That file is never exported, since an export has the trained model's own config.

`source` and each `location` are a folder or a hub name. The location `BYTES` means the built-in byte-level tokenizer.

Only `gather_assets`, and the opening of a checkpoint of the older format 1, can use the network. For a hub name they
download the tokenizer, config.json and the side files, and never the weights.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from xbackend.checkpoint import side_files
from xbackend.checkpoint.side_files import CONFIG, GENERATION_CONFIG, MODEL_FILES, TOKENIZER_FILES
from xbackend.checkpoint.tokenizer_files import (
    ensure_tokenizer_loads_as,
    read_json_if_present,
    save_portable,
    try_load_tokenizer,
    write_json,
)
from xbackend.data.tokenizer import BYTES, PretrainedTokenizer, add_stock_tokens, stock_byte_tokenizer
from xbackend.job.hub import read_json
from xbackend.messages import note
from xbackend.rundir.manifest import ASSETS, Checkpoint

from . import special_tokens
from .assets_format_1 import add_missing_assets
from .source_assets import copy_tokenizer_files, read_generation_config, remap_generation_config

_ALL_FILES = ("**/*",)
#: A note names at most this many files.
_MAX_NAMED_FILES = 5


def gather_assets(
    *, source: str | None, tokenizer_location: str | None, is_tokenizer_required: bool, added_tokens: Sequence[str] = ()
) -> dict[str, bytes]:
    """Return the contents of the files that make a checkpoint usable without its source, by path in the checkpoint.

    Args:
        source: The location of the pretrained model, or None if the model has no files.
        tokenizer_location: The location of the tokenizer, or None if the run has none.
        is_tokenizer_required: Whether to raise InputError if `tokenizer_location` has no tokenizer.
        added_tokens: The job's `model.added_tokens`.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        tokenizer = None
        if tokenizer_location:
            tokenizer = _load_tokenizer(tokenizer_location, is_required=is_tokenizer_required)
            _gather_tokenizer_files(tokenizer_location, folder, tokenizer)
        if tokenizer is not None and added_tokens:
            add_stock_tokens(tokenizer, added_tokens)
            save_portable(tokenizer, folder)
            ensure_tokenizer_loads_as(folder, tokenizer)
        if source:
            _gather_model_files(source, folder)
            if tokenizer is not None and tokenizer_location != source:
                remap_generation_config(source, folder, tokenizer)

        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {f"{ASSETS}/{path.relative_to(folder)}": path.read_bytes() for path in files}


def _load_tokenizer(location: str, *, is_required: bool) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer at `location`. If there is none, raise InputError if it is required, or else return None."""
    tokenizer: PreTrainedTokenizerBase | None
    if location == BYTES:
        tokenizer = stock_byte_tokenizer()
    elif is_required:
        tokenizer = PretrainedTokenizer(location).stock
    else:
        # Token files need no tokenizer, so the model's folder need not have one.
        tokenizer = try_load_tokenizer(location)
    return tokenizer


def _gather_tokenizer_files(location: str, folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Copy the tokenizer's files from `location` into `folder`, and make sure that they load as `tokenizer` there."""
    if location == BYTES:
        save_portable(stock_byte_tokenizer(), folder)
        return

    origin = side_files.fetch_folder(location, TOKENIZER_FILES)
    if origin:
        copy_tokenizer_files(origin, folder)
    if tokenizer is not None:
        ensure_tokenizer_loads_as(folder, tokenizer)


def _gather_model_files(source: str, folder: Path) -> None:
    """Copy the source's side files into `folder`, and tell the user which files of unknown kinds are left out."""
    origin = side_files.fetch_folder(source, MODEL_FILES)
    if origin is None:
        return
    side_files.copy_files(origin, MODEL_FILES, folder)

    unknown = side_files.list_unknown_files(origin)
    if not unknown:
        return
    names = ", ".join(unknown[:_MAX_NAMED_FILES])
    if len(unknown) > _MAX_NAMED_FILES:
        names += f" and {len(unknown) - _MAX_NAMED_FILES} more"
    note(f"exports leave out these files of {source}, which are of an unknown kind: {names}")


@dataclass(frozen=True)
class CheckpointAssets:
    """A temporary copy of a checkpoint's assets, and the tokenizer among them."""

    folder: Path
    #: None for a run on token files that was given no tokenizer.
    tokenizer: PreTrainedTokenizerBase | None


@contextlib.contextmanager
def open_checkpoint_assets(checkpoint: Checkpoint, source: str | None) -> Iterator[CheckpointAssets]:
    """Yield a temporary copy of a checkpoint's assets, whose generation config has the tokenizer's EOS token.

    `source` is where the run's source is now. Only a checkpoint of format 1 needs it, to fetch the files that
    this format did not store.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        side_files.copy_files(checkpoint.folder / ASSETS, _ALL_FILES, folder)
        assets = CheckpointAssets(folder=folder, tokenizer=try_load_tokenizer(folder))

        if checkpoint.manifest.format_version == 1:
            add_missing_assets(folder, checkpoint.manifest, tokenizer=assets.tokenizer, source=source)
        if assets.tokenizer is not None:
            _sync_generation_config(checkpoint, folder, assets.tokenizer)
        yield assets


def _sync_generation_config(checkpoint: Checkpoint, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make sure that `folder` has a generation config which stops at the end tokens that the run trained with."""
    manifest = checkpoint.manifest
    stored = read_generation_config(folder)
    generation = stored
    if generation is None:
        defaults = special_tokens.derive_generation_config(manifest.model.config)
        generation = special_tokens.sync_bos_and_pad_token_ids(defaults, tokenizer)

    job_overrides = manifest.job["model"]["config"] or {}
    job_eos_ids = special_tokens.read_eos_token_ids(job_overrides)
    synced = special_tokens.sync_eos_token_ids(generation, tokenizer, job_eos_ids)
    if synced != stored:
        write_json(folder / GENERATION_CONFIG, synced)


def export_assets(checkpoint: Checkpoint, source: str | None, target: Path) -> None:
    """Add a language model's assets to its export in `target`, and update the special token ids in its config.json."""
    with open_checkpoint_assets(checkpoint, source) as assets:
        (assets.folder / CONFIG).unlink(missing_ok=True)
        side_files.copy_files(assets.folder, _ALL_FILES, target)
        tokenizer = assets.tokenizer
        if tokenizer is None:
            return

        # An adapter has no config, and a plug-in's family may have one that is not transformers'.
        config = read_json_if_present(target / CONFIG)
        if "model_type" in config:
            generation_eos_ids = special_tokens.read_eos_token_ids(read_json(target / GENERATION_CONFIG))
            write_json(target / CONFIG, special_tokens.sync_config_token_ids(config, tokenizer, generation_eos_ids))
        ensure_tokenizer_loads_as(target, tokenizer)
