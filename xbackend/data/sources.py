"""From `data.path` to token files, tokenizing what is still text."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from xbackend.data import builtin
from xbackend.data.cache import cache_folder
from xbackend.data.indexed import token_files
from xbackend.data.text import JSON_ENDINGS, TEXT_ENDINGS, ending
from xbackend.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from xbackend.data.tokenizing import tokenized
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.messages import note

_TABLE_ENDINGS = (".arrow", ".csv", ".npy", ".npz", ".parquet", ".tsv", ".xlsx")
_ARCHIVE_ENDINGS = (".7z", ".bz2", ".tar", ".tgz", ".xz", ".zip", ".zst")


@dataclass(frozen=True)
class Corpus:
    """One entry of `data.path`, as token files."""

    name: str
    prefixes: tuple[Path, ...]
    weight: float | None
    from_text: bool = False


def prepare_corpora(file: JobFile, model: ResolvedModel) -> list[Corpus]:
    data = file.job.data
    if data.path is None:
        raise InputError("the job has no data. Set data.path to text, JSON Lines, a .bin/.idx prefix or a folder.")
    cache = cache_folder(file)
    tokenizer: Callable[[], Tokenizer] = functools.cache(lambda: _tokenizer(file, model))
    found = [
        ([], [builtin.write_builtin(entry.path, data.text_key, cache)])
        if entry.path.startswith(builtin.PREFIX)
        else _find(file.path(entry.path), ours={(cache / "tokens").resolve(), file.path(file.output).resolve()})
        for entry in data.path
    ]
    return [
        Corpus(entry.path, tuple(prefixes), entry.weight)
        if prefixes
        else Corpus(entry.path, (tokenized(texts, tokenizer(), data.text_key, cache),), entry.weight, from_text=True)
        for entry, (prefixes, texts) in zip(data.path, found, strict=True)
    ]


def _find(path: Path, ours: set[Path]) -> tuple[list[Path], list[Path]]:
    """The token prefixes at `path`, or else its text files. The folders in `ours` hold no data of the user's."""
    if any(file.is_file() for file in token_files(path)):
        return [path], []
    if path.is_file():
        if path.suffix in (".bin", ".idx"):
            return [path.with_suffix("")], []
        if ending(path) in _TABLE_ENDINGS:
            raise InputError(f"data.path: {path} is not text, JSON Lines or .bin/.idx. Convert it to JSON Lines.")
        if path.suffix.lower() in _ARCHIVE_ENDINGS:
            raise InputError(f"data.path: {path} is compressed in a format other than gzip. Unpack it.")
        return [], [path]
    if not path.is_dir():
        raise InputError(
            f"data.path: there is no {path}, nor a .bin/.idx pair of that name. "
            "Paths start at the job file, or a script's working folder."
        )
    files = list(files_under(path, ours | {path.resolve()}))
    prefixes = sorted({file.with_suffix("") for file in files if file.suffix in (".bin", ".idx")})
    texts = [] if prefixes else [file for file in files if ending(file) in (*TEXT_ENDINGS, *JSON_ENDINGS)]
    if any(ending(file) in (".jsonl", ".ndjson") for file in texts):
        texts = [file for file in texts if ending(file) != ".json"]  # Beside JSON Lines, those describe the dataset.
    if not prefixes and not texts:
        endings = ", ".join((*TEXT_ENDINGS, *JSON_ENDINGS))
        raise InputError(f"data.path: {path} has no .bin/.idx pair, and no file that ends in {endings}.")
    used = {*texts, *(file for prefix in prefixes for file in token_files(prefix))}
    if others := [file for file in files if file not in used]:
        kind = "token files" if prefixes else "text files"
        note(f"reading the {kind} in {path}, and leaving out {len(others)} other file(s), such as {others[0].name}")
    return prefixes, texts


def files_under(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """In the order of their names, through links too, and each folder once. Hidden ones are left out."""
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in skipped:
            skipped.add(path.resolve())
            yield from files_under(path, skipped)


def _tokenizer(file: JobFile, model: ResolvedModel) -> Tokenizer:
    stated = file.job.data.tokenizer
    if stated and stated != BYTES and file.path(stated).exists():
        location = str(file.path(stated))
    else:
        location = stated or model.location or BYTES
    if not stated and not model.location:
        note(f"the model has no tokenizer and data.tokenizer is not set: tokenizing as {BYTES}")
    tokenizer = load_tokenizer(location)
    if tokenizer.vocabulary > model.sizes.vocabulary:
        raise InputError(
            f"the tokenizer {location} has {tokenizer.vocabulary} tokens, but the model only {model.sizes.vocabulary}. "
            f"Use the model's own tokenizer, or set model.config.vocab_size = {tokenizer.vocabulary}."
        )
    return tokenizer
