"""Detect credentials in the paths and names of a job, such as `https://user:password@host/model`.

These values are copied into scripts, checkpoints and reports, so `job.file` rejects a job that has one. The check is
not part of the schema, because the job that is stored in an existing run must always load.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.secrets import has_credential

#: The error message, which follows the name of the offending key.
CREDENTIAL_ERROR = "has a token or a login in it, which a job must not hold. Pass secrets in the environment"
#: The keys whose values are paths, model names or hosts. None is fetched as a URL, so none needs a credential.
_PATH_AND_HOST_KEYS = (
    *("model.source", "model.components", "lora.adapter", "checkpoint.start_from", "output.dir", "sample.images"),
    *("data.path", "data.tokenizer", "data.cache", "data.captions", "data.images", "data.folder"),
    *("data.chat_template", "eval.path", "eval.captions"),
    *("cluster.master_addr", "cluster.hardware", "cluster.image", "cluster.volume_claim"),
)


def find_keys_with_credentials(tables: Mapping[str, object], root: Path) -> list[str]:
    """Return the dotted keys of a job's `tables` whose path or name contains an access token or a password.

    A value that names an existing file is accepted even if it looks like a credential. Relative paths start at `root`.
    """
    keys = []
    for key in _PATH_AND_HOST_KEYS:
        table_name, name = key.split(".")
        table = tables.get(table_name)
        if not isinstance(table, Mapping):
            continue

        texts = _iter_strings(table.get(name))
        if any(has_credential(text) and not _path_exists(root, text) for text in texts):
            keys.append(key)
    return keys


def _path_exists(root: Path, text: str) -> bool:
    return os.path.lexists(root / os.path.expanduser(text))


def _iter_strings(value: object) -> Iterator[str]:
    """Yield each string in `value`, searching nested lists and tables."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_strings(item)
    elif isinstance(value, str):
        yield value
