"""Text that needs no download, for the demo and for rehearsals. It goes to a file, to be read like any other."""

import json
from collections.abc import Callable
from pathlib import Path

from xbackend.data.cache import unwritable
from xbackend.errors import InputError, suggest
from xbackend.files.atomic import atomic_write
from xbackend.seeds import derive_seed

PREFIX = "builtin:"
REHEARSAL = f"{PREFIX}rehearsal"


def _python_docs() -> list[str]:
    from pydoc_data.topics import topics

    return list(dict.fromkeys(text for _, text in sorted(topics.items())))


def _rehearsal() -> list[str]:
    words = ["every", "rank", "trains", "the", "same", "model", "on", "any", "chip", "and", "layout", "again"]
    return [" ".join(words[derive_seed(line, place) % len(words)] for place in range(24)) for line in range(200)]


_TEXTS: dict[str, Callable[[], list[str]]] = {f"{PREFIX}python-docs": _python_docs, REHEARSAL: _rehearsal}


def write_builtin(name: str, text_key: str, folder: Path) -> Path:
    if name not in _TEXTS:
        raise InputError(f"data.path: there is no {name}. {suggest(name, _TEXTS)}")
    content = "".join(json.dumps({text_key: text}) + "\n" for text in _TEXTS[name]())
    path = folder / f"{name.removeprefix(PREFIX)}-{derive_seed(content):x}.jsonl"
    if not path.exists():
        try:
            with atomic_write(path) as own:
                own.write_text(content, encoding="utf-8")
        except OSError as error:
            raise unwritable(folder, error) from None
    return path
