"""Built-in corpora that need no download, selected with `data.path = "builtin:NAME"`.

`builtin:python-docs` is real text for the demo. `builtin:rehearsal` is random words, for dry runs of a job. Each corpus
is written to a JSON Lines file in the cache, and then read like any other file.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from xbackend.data.cache import unwritable_cache_error
from xbackend.errors import InputError, suggest
from xbackend.files.atomic import atomic_write
from xbackend.seeds import derive_seed

PREFIX = "builtin:"
REHEARSAL = f"{PREFIX}rehearsal"

_REHEARSAL_WORDS = ("every", "rank", "trains", "the", "same", "model", "on", "any", "chip", "and", "layout", "again")
_REHEARSAL_DOCUMENTS = 200
_WORDS_PER_DOCUMENT = 24


def _python_help_texts() -> list[str]:
    """Return the topics of Python's interactive help, each text once."""
    from pydoc_data.topics import topics

    texts = [topics[name] for name in sorted(topics)]
    return list(dict.fromkeys(texts))


def _rehearsal_texts() -> list[str]:
    """Return documents of words in a random order that is the same on every machine."""
    documents = []
    for number in range(_REHEARSAL_DOCUMENTS):
        draws = [derive_seed(number, position) for position in range(_WORDS_PER_DOCUMENT)]
        words = [_REHEARSAL_WORDS[draw % len(_REHEARSAL_WORDS)] for draw in draws]
        documents.append(" ".join(words))
    return documents


_CORPORA: dict[str, Callable[[], list[str]]] = {
    f"{PREFIX}python-docs": _python_help_texts,
    REHEARSAL: _rehearsal_texts,
}


def write_builtin(name: str, text_key: str, folder: Path) -> Path:
    """Write the corpus `name` as JSON Lines into `folder`, unless it is there already, and return the file."""
    if name not in _CORPORA:
        raise InputError(f"data.path: there is no {name}. {suggest(name, _CORPORA)}")

    return write_records(name, [{text_key: text} for text in _CORPORA[name]()], folder)


def write_records(name: str, records: Sequence[Mapping[str, object]], folder: Path) -> Path:
    """Write the built-in data set `name` as JSON Lines into `folder`, unless it is there, and return the file."""
    content = "".join(f"{json.dumps(record)}\n" for record in records)
    path = folder / f"{name.removeprefix(PREFIX)}-{derive_seed(content):x}.jsonl"
    if path.exists():
        return path

    try:
        with atomic_write(path) as temporary:
            temporary.write_text(content, encoding="utf-8")
    except OSError as error:
        raise unwritable_cache_error(folder, error) from None
    return path
