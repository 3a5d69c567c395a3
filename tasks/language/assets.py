"""The files that go with a language model's weights, into checkpoints and from there into exports.

A checkpoint's assets are the tokenizer's files and the source's side files, as they were. The config.json that lay
beside the tokenizer is among them, since transformers reads the tokenizer by it. No export gets that one.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from xbackend.checkpoint import side_files
from xbackend.checkpoint.side_files import CONFIG, GENERATION_CONFIG, MODEL_FILES, TOKENIZER_CONFIG, TOKENIZER_FILES
from xbackend.checkpoint.tokenizer_files import make_read_as, reads_as, save_portable, tokenizer_at, write_json
from xbackend.data.tokenizer import BYTES, PretrainedTokenizer, stock_byte_tokenizer
from xbackend.errors import InputError
from xbackend.job.hub import read_json
from xbackend.messages import note
from xbackend.rundir.manifest import ASSETS, Checkpoint
from xbackend.spec.family import without_login

from . import special_tokens


def gather_assets(
    *, source: str | None, tokenizer_location: str | None, is_tokenizer_required: bool
) -> dict[str, bytes]:
    """Return the files that make a checkpoint usable without its source, by their names in the checkpoint."""
    location = tokenizer_location
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = None
        if location:
            tokenizer = _load_tokenizer(location, required=is_tokenizer_required)
            _gather_tokenizer(location, folder, tokenizer)
        if source:
            _gather_model_files(source, folder)
        if source and tokenizer is not None and location != source:
            _translate_generation_config(source, folder, tokenizer)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {f"{ASSETS}/{path.relative_to(folder)}": path.read_bytes() for path in files}


def _load_tokenizer(location: str, required: bool) -> PreTrainedTokenizerBase | None:
    tokenizer: PreTrainedTokenizerBase | None
    if location == BYTES:
        tokenizer = stock_byte_tokenizer()
    elif required:
        tokenizer = PretrainedTokenizer(location).stock
    else:
        # Token files need no tokenizer, so the model's folder need not have one.
        tokenizer = tokenizer_at(location)
    return tokenizer


def _gather_tokenizer(location: str, folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    if location == BYTES:
        save_portable(stock_byte_tokenizer(), folder)
        return
    origin = side_files.folder_with(location, TOKENIZER_FILES)
    if origin:
        side_files.copy_files(origin, (*TOKENIZER_FILES, CONFIG), folder)
        _remove_logins(folder)
    if tokenizer is not None:
        make_read_as(folder, tokenizer)


def _remove_logins(folder: Path) -> None:
    for name in (CONFIG, TOKENIZER_CONFIG):
        with contextlib.suppress(InputError):  # It is absent, or no library reads it either.
            settings = read_json(folder / name)
            if without_login(settings) != settings:
                write_json(folder / name, without_login(settings))


def _gather_model_files(source: str, folder: Path) -> None:
    origin = side_files.folder_with(source, MODEL_FILES)
    if origin is None:
        return
    side_files.copy_files(origin, MODEL_FILES, folder)
    unknown = side_files.unknown_files(origin)
    if unknown:
        more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
        note(f"exports leave out these files of {source}, which are of no known kind: {', '.join(unknown[:5])}{more}")


def _translate_generation_config(source: str, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """For a run whose tokenizer is not from its source."""
    origin = side_files.folder_with(source, ())
    if origin is None:
        return
    generation = _generation_config_in(folder)
    if generation is None:
        config = read_json(origin / CONFIG) if (origin / CONFIG).is_file() else {}
        generation = special_tokens.default_generation_config(config)
    translated = special_tokens.translated_generation_config(generation, tokenizer_at(source), tokenizer)
    if translated != generation:
        write_json(folder / GENERATION_CONFIG, translated)


def _generation_config_in(folder: Path) -> dict[str, Any] | None:
    if not (folder / GENERATION_CONFIG).is_file():
        return None
    try:
        return read_json(folder / GENERATION_CONFIG)
    except InputError:
        note(f"the source's {GENERATION_CONFIG} is no JSON object: as transformers does, going by the model's config")
        return None


@dataclass(frozen=True)
class RunAssets:
    folder: Path
    #: None for a run on token files that was given no tokenizer.
    tokenizer: PreTrainedTokenizerBase | None


@contextlib.contextmanager
def run_assets(checkpoint: Checkpoint, source: str | None) -> Iterator[RunAssets]:
    """A temporary folder of a language model's assets, whose generation config agrees with the tokenizer.

    `source` is where the run's source is now.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        side_files.copy_files(checkpoint.folder / ASSETS, ["**/*"], folder)
        tokenizer = tokenizer_at(folder)
        if checkpoint.manifest.format_version == 1:
            _restore_source_files(checkpoint, source, folder, tokenizer)
        if tokenizer is not None:
            _settle_generation_config(checkpoint, folder, tokenizer)
        yield RunAssets(folder, tokenizer)


def _restore_source_files(
    checkpoint: Checkpoint, source: str | None, folder: Path, tokenizer: PreTrainedTokenizerBase | None
) -> None:
    """Format 1 kept the tokenizer as transformers 5 saves it, and of the side files only the generation config."""
    location = checkpoint.manifest.job["data"]["tokenizer"]
    is_source_tokenizer = location in (None, checkpoint.manifest.model.location)
    if is_source_tokenizer:
        location = source
    if tokenizer is not None:
        origin = None
        if location and location != BYTES:
            origin = side_files.folder_with(location, TOKENIZER_FILES)
        if origin and reads_as(origin, tokenizer):
            for pattern in TOKENIZER_FILES:
                for resaved in folder.glob(pattern):
                    resaved.unlink()
            side_files.copy_files(origin, (*TOKENIZER_FILES, CONFIG), folder)
        else:
            save_portable(tokenizer, folder)
    origin = side_files.folder_with(source, MODEL_FILES) if source else None
    if source and origin:
        missing = [pattern for pattern in MODEL_FILES if not (folder / pattern).is_file()]
        side_files.copy_files(origin, missing, folder)
        if tokenizer is not None and not is_source_tokenizer:
            _translate_generation_config(source, folder, tokenizer)


def _settle_generation_config(checkpoint: Checkpoint, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    stored = _generation_config_in(folder)
    generation = stored
    if generation is None:
        defaults = special_tokens.default_generation_config(checkpoint.manifest.model.config)
        generation = special_tokens.with_start_and_padding(defaults, tokenizer)
    job_ends = special_tokens.end_tokens(checkpoint.manifest.job["model"]["config"] or {})
    agreeing = special_tokens.agreeing_generation_config(generation, tokenizer, job_ends)
    if agreeing != stored:
        write_json(folder / GENERATION_CONFIG, agreeing)


def export_assets(checkpoint: Checkpoint, source: str | None, target: Path) -> None:
    """Add a language model's assets to its export in `target`, and make the config there agree with them."""
    with run_assets(checkpoint, source) as assets:
        (assets.folder / CONFIG).unlink(missing_ok=True)
        side_files.copy_files(assets.folder, ["**/*"], target)
        tokenizer = assets.tokenizer
        if tokenizer is None:
            return
        # An adapter has no config, and a plug-in's family may have one that is not transformers'.
        config = read_json(target / CONFIG) if (target / CONFIG).is_file() else {}
        if "model_type" in config:
            ends = special_tokens.end_tokens(read_json(target / GENERATION_CONFIG))
            write_json(target / CONFIG, special_tokens.agreeing_config(config, tokenizer, ends))
        make_read_as(target, tokenizer)
