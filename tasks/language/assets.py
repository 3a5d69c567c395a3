"""Copy a language model's "assets" from its source into checkpoints, and from checkpoints into exports.

The assets are the tokenizer's files and the source's other non-weight ("side") files, such as its generation config and
its licence. The config.json beside the tokenizer is included, because transformers chooses the tokenizer's class by it.
That file is never exported, since an export has the trained model's own config.

`source` and each `location` are a folder or a hub name. The location `BYTES` means the built-in byte-level tokenizer.
"Format 1" is the checkpoint format of an earlier release, which stored fewer assets.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from xbackend.checkpoint import side_files
from xbackend.checkpoint.side_files import CONFIG, GENERATION_CONFIG, MODEL_FILES, TOKENIZER_CONFIG, TOKENIZER_FILES
from xbackend.checkpoint.tokenizer_files import (
    read_json_if_present,
    repair_tokenizer_files,
    save_portable,
    tokenizer_at,
    tokenizer_matches,
    write_json,
)
from xbackend.data.tokenizer import BYTES, PretrainedTokenizer, stock_byte_tokenizer
from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.hub import read_json
from xbackend.messages import note
from xbackend.rundir.manifest import ASSETS, Checkpoint
from xbackend.spec.family import without_login

from . import special_tokens

_ALL_FILES = ("**/*",)
#: A note names at most this many files.
_MAX_NAMED_FILES = 5


def gather_assets(
    *, source: str | None, tokenizer_location: str | None, is_tokenizer_required: bool
) -> dict[str, bytes]:
    """Return the contents of the files that make a checkpoint usable without its source, by path in the checkpoint.

    Args:
        source: The location of the pretrained model, or None if the model has no files.
        tokenizer_location: The location of the tokenizer, or None if the run has none.
        is_tokenizer_required: Whether to raise InputError if `tokenizer_location` has no tokenizer.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        tokenizer = None
        if tokenizer_location:
            tokenizer = _load_tokenizer(tokenizer_location, is_required=is_tokenizer_required)
            _gather_tokenizer_files(tokenizer_location, folder, tokenizer)
        if source:
            _gather_model_files(source, folder)
            if tokenizer is not None and tokenizer_location != source:
                _translate_generation_config(source, folder, tokenizer)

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
        tokenizer = tokenizer_at(location)
    return tokenizer


def _gather_tokenizer_files(location: str, folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Copy the tokenizer's files from `location` into `folder`, and make sure that they load as `tokenizer` there."""
    if location == BYTES:
        save_portable(stock_byte_tokenizer(), folder)
        return

    origin = side_files.folder_with(location, TOKENIZER_FILES)
    if origin:
        side_files.copy_files(origin, (*TOKENIZER_FILES, CONFIG), folder)
        _remove_logins(folder)
    if tokenizer is not None:
        repair_tokenizer_files(folder, tokenizer)


def _remove_logins(folder: Path) -> None:
    """Remove the hub tokens that a library has saved into a config. A file that has none stays byte for byte."""
    for name in (CONFIG, TOKENIZER_CONFIG):
        with contextlib.suppress(InputError):  # The file is absent, or no library can read it either.
            settings = read_json(folder / name)
            cleaned = without_login(settings)
            if cleaned != settings:
                write_json(folder / name, cleaned)


def _gather_model_files(source: str, folder: Path) -> None:
    """Copy the source's side files into `folder`, and tell the user which files of unknown kinds are left out."""
    origin = side_files.folder_with(source, MODEL_FILES)
    if origin is None:
        return
    side_files.copy_files(origin, MODEL_FILES, folder)

    unknown = side_files.unknown_files(origin)
    if not unknown:
        return
    names = ", ".join(unknown[:_MAX_NAMED_FILES])
    if len(unknown) > _MAX_NAMED_FILES:
        names += f" and {len(unknown) - _MAX_NAMED_FILES} more"
    note(f"exports leave out these files of {source}, which are of no known kind: {names}")


def _translate_generation_config(source: str, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Restate the generation config in `folder` in the token ids of `tokenizer`, which is not the source's own."""
    origin = side_files.folder_with(source, ())
    if origin is None:
        return

    generation = _read_generation_config(folder)
    if generation is None:
        generation = special_tokens.default_generation_config(read_json_if_present(origin / CONFIG))

    translated = special_tokens.translated_generation_config(generation, old=tokenizer_at(source), new=tokenizer)
    if translated != generation:
        write_json(folder / GENERATION_CONFIG, translated)


def _read_generation_config(folder: Path) -> DocumentTable | None:
    """Return the folder's generation config, or None if it has none that can be read."""
    if not (folder / GENERATION_CONFIG).is_file():
        return None
    try:
        return read_json(folder / GENERATION_CONFIG)
    except InputError:
        note(f"the source's {GENERATION_CONFIG} is no JSON object, so the model's config is used, as in transformers")
        return None


@dataclass(frozen=True)
class RunAssets:
    """A temporary copy of a checkpoint's assets, and the tokenizer among them."""

    folder: Path
    #: None for a run on token files that was given no tokenizer.
    tokenizer: PreTrainedTokenizerBase | None


@contextlib.contextmanager
def run_assets(checkpoint: Checkpoint, source: str | None) -> Iterator[RunAssets]:
    """Yield a temporary copy of a checkpoint's assets, whose generation config agrees with the tokenizer.

    `source` is where the run's source is now. Only a checkpoint of format 1 needs it.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        side_files.copy_files(checkpoint.folder / ASSETS, _ALL_FILES, folder)
        assets = RunAssets(folder=folder, tokenizer=tokenizer_at(folder))

        if checkpoint.manifest.format_version == 1:
            _complete_format_1_assets(assets, checkpoint, source)
        if assets.tokenizer is not None:
            _align_generation_config(checkpoint, folder, assets.tokenizer)
        yield assets


def _complete_format_1_assets(assets: RunAssets, checkpoint: Checkpoint, source: str | None) -> None:
    """Add the files that a format 1 checkpoint lacks to `assets`, from the run's source if that is still available.

    Format 1 stored the tokenizer as transformers 5 saves it, and no side file except the generation config.
    """
    tokenizer_location = checkpoint.manifest.job["data"]["tokenizer"]
    is_source_tokenizer = tokenizer_location in (None, checkpoint.manifest.model.location)
    if is_source_tokenizer:
        tokenizer_location = source
    if assets.tokenizer is not None:
        _restore_tokenizer_files(tokenizer_location, assets.folder, assets.tokenizer)

    if not source:
        return
    origin = side_files.folder_with(source, MODEL_FILES)
    if origin is None:
        return

    side_files.copy_files(origin, MODEL_FILES, assets.folder, overwrite=False)
    if assets.tokenizer is not None and not is_source_tokenizer:
        _translate_generation_config(source, assets.folder, assets.tokenizer)


def _restore_tokenizer_files(location: str | None, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Replace the tokenizer's files in `folder` by the originals at `location`.

    If the originals are gone or have changed, `tokenizer` is saved in a form that transformers 4 reads too.
    """
    origin = None
    if location and location != BYTES:
        origin = side_files.folder_with(location, TOKENIZER_FILES)
    if origin is None or not tokenizer_matches(origin, tokenizer):
        save_portable(tokenizer, folder)
        return

    for pattern in TOKENIZER_FILES:
        for file in folder.glob(pattern):
            file.unlink()
    side_files.copy_files(origin, (*TOKENIZER_FILES, CONFIG), folder)
    _remove_logins(folder)


def _align_generation_config(checkpoint: Checkpoint, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make sure that `folder` has a generation config which stops at the end tokens that the run trained with."""
    manifest = checkpoint.manifest
    stored = _read_generation_config(folder)
    generation = stored
    if generation is None:
        defaults = special_tokens.default_generation_config(manifest.model.config)
        generation = special_tokens.with_start_and_padding(defaults, tokenizer)

    job_overrides = manifest.job["model"]["config"] or {}
    job_ends = special_tokens.end_tokens(job_overrides)
    agreeing = special_tokens.agreeing_generation_config(generation, tokenizer, job_ends)
    if agreeing != stored:
        write_json(folder / GENERATION_CONFIG, agreeing)


def export_assets(checkpoint: Checkpoint, source: str | None, target: Path) -> None:
    """Add a language model's assets to its export in `target`, and make the config there agree with them."""
    with run_assets(checkpoint, source) as assets:
        (assets.folder / CONFIG).unlink(missing_ok=True)
        side_files.copy_files(assets.folder, _ALL_FILES, target)
        tokenizer = assets.tokenizer
        if tokenizer is None:
            return

        # An adapter has no config, and a plug-in's family may have one that is not transformers'.
        config = read_json_if_present(target / CONFIG)
        if "model_type" in config:
            generation_ends = special_tokens.end_tokens(read_json(target / GENERATION_CONFIG))
            write_json(target / CONFIG, special_tokens.agreeing_config(config, tokenizer, generation_ends))
        repair_tokenizer_files(target, tokenizer)
