"""Complete the assets (tokenizer, generation config, licence and so on) of a checkpoint of format 1.

Format 1, which an earlier release wrote, stored the tokenizer as transformers 5 saves it, and no other file except the
generation config. `assets.open_checkpoint_assets` calls `add_missing_assets` on a temporary copy, so the checkpoint
itself never changes. A location is a folder, a hub name, or `BYTES` for the built-in byte-level tokenizer.
"""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from xbackend.checkpoint import side_files
from xbackend.checkpoint.side_files import MODEL_FILES, TOKENIZER_FILES
from xbackend.checkpoint.tokenizer_files import save_portable, tokenizer_matches
from xbackend.data.tokenizer import BYTES
from xbackend.rundir.manifest import Manifest

from .source_assets import copy_tokenizer_files, remap_generation_config


def add_missing_assets(
    folder: Path, manifest: Manifest, *, tokenizer: PreTrainedTokenizerBase | None, source: str | None
) -> None:
    """Add the files that format 1 did not store to `folder`, as far as the run's source is still available.

    If the source or the tokenizer is on the hub, those files are downloaded. Weights never are.

    Args:
        folder: A copy of the checkpoint's assets.
        manifest: The checkpoint's record of its job and model.
        tokenizer: The tokenizer that loads from `folder`, or None if the run had none.
        source: The present location of the pretrained model, or None if the model has no files.
    """
    tokenizer_location = manifest.job["data"]["tokenizer"]
    is_source_tokenizer = tokenizer_location in (None, manifest.model.location)
    if is_source_tokenizer:
        tokenizer_location = source
    if tokenizer is not None:
        _restore_tokenizer_files(tokenizer_location, folder, tokenizer)

    if not source:
        return
    origin = side_files.fetch_folder(source, MODEL_FILES)
    if origin is None:
        return

    side_files.copy_files(origin, MODEL_FILES, folder, overwrite=False)
    if tokenizer is not None and not is_source_tokenizer:
        remap_generation_config(source, folder, tokenizer)


def _restore_tokenizer_files(location: str | None, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Replace the tokenizer's files in `folder` by the originals at `location`.

    If the originals are gone or have changed, `tokenizer` is saved in a form that transformers 4 reads too.
    """
    origin = None
    if location and location != BYTES:
        origin = side_files.fetch_folder(location, TOKENIZER_FILES)
    if origin is None or not tokenizer_matches(origin, tokenizer):
        save_portable(tokenizer, folder)
        return

    for pattern in TOKENIZER_FILES:
        for file in folder.glob(pattern):
            file.unlink()
    copy_tokenizer_files(origin, folder)
