"""Refusing a token or a login in a job's paths and names, which are copied into scripts, checkpoints and reports.

This is no part of the schema, so that a stored job opens whatever it states.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.secrets import has_credential

REFUSAL = "has a token or a login in it, which a job must not hold. Pass secrets in the environment"
#: The keys, and the tables, that name a file, a model or a host. None of them is a URL that is fetched.
_NAMING_KEYS = (
    *("model.source", "model.components", "lora.adapter", "checkpoint.start_from", "output.dir", "sample.images"),
    *("data.path", "data.tokenizer", "data.cache", "data.captions", "data.images", "data.folder"),
    *("eval.path", "eval.captions"),
    *("cluster.master_addr", "cluster.hardware", "cluster.image", "cluster.volume_claim"),
)


def keys_with_credentials(tables: Mapping[str, object], root: Path) -> list[str]:
    """A path that exists is a path, whatever it looks like. Relative ones start at `root`."""
    found = []
    for key in _NAMING_KEYS:
        table_name, name = key.split(".")
        table = tables.get(table_name)
        if not isinstance(table, Mapping):
            continue
        suspects = filter(has_credential, _texts(table.get(name)))
        if not all(os.path.lexists(root / os.path.expanduser(text)) for text in suspects):
            found.append(key)
    return found


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
