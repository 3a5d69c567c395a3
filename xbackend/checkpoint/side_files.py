"""Finds and copies a pretrained model's side files, such as its tokenizer, generation config and licence.

These files remain valid after training, so checkpoints and exports include them. Only listed names are copied, since a
model's folder may also contain the old weights, a trainer's state and private files.
"""

import fnmatch
import shutil
from collections.abc import Sequence
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.hub import cached_file, fetch
from xbackend.messages import note

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

#: Glob patterns of a tokenizer's settings, vocabulary, chat templates and code.
TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    "tokenizer.json",
    "tokenizer.*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.model",
    "tokenizer.model.v*",
    "*.tiktoken",
    "*.spm",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "bpe.codes",
    "chat_template*",
    "*.jinja",
    "additional_chat_templates/*.jinja",
    "tokenization_*.py",
)
LICENCE_FILES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "*_LICENSE*", "NOTICE*", "Notice*", "USE_POLICY*", "COPYING*")
#: The side files that belong to the model, and not to its tokenizer.
MODEL_FILES = (
    GENERATION_CONFIG,
    "*processor_config.json",
    "configuration.json",
    "configuration_*.py",
    "modeling_*.py",
    *LICENCE_FILES,
)
#: Files that hold or describe the source's weights or their training, and so would be wrong beside other weights.
_STALE_FILES = (
    "*.safetensors",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.onnx",
    "*.gguf",
    "*.tflite",
    "*.index.json",
    CONFIG,
    "params.json",
    "adapter_config.json",
    "README*",
    "trainer_state.json",
    "*_results.json",
)
_HIDDEN_FILES = ".*"


def fetch_folder(location: str, patterns: Sequence[str]) -> Path | None:
    """Return the local folder of an absolute path or a hub name, or None if it cannot be reached.

    Of a hub model, the config and the files that match `patterns` are downloaded.
    """
    try:
        folder = fetch("model.source", location, CONFIG, *patterns)
    except InputError:
        # Offline, the hub's client refuses a download that lacks any matching file, such as a licence.
        cached = cached_file(location, TOKENIZER_CONFIG) or cached_file(location, CONFIG)
        if cached is None:
            return None
        note(f"cannot download {location}, so exports include only those of its files that are on this machine")
        return cached.parent

    if not folder.is_dir():
        return None
    return folder


def copy_files(source: Path, patterns: Sequence[str], target: Path, *, overwrite: bool = True) -> None:
    """Copy the files that match `patterns`, except hidden ones. A link, as in the hub's cache, becomes a real file.

    With `overwrite=False`, a file that `target` already has is kept.
    """
    for pattern in patterns:
        for file in source.glob(pattern):
            if not file.is_file() or file.name.startswith("."):
                continue
            copy = target / file.relative_to(source)
            if not overwrite and copy.exists():
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def list_unknown_files(source: Path) -> list[str]:
    """Return the sorted names of the files in `source` that match none of this module's lists of patterns."""
    names = [file.name for file in source.iterdir() if file.is_file()]
    return sorted(name for name in names if not _is_known(name))


def _is_known(name: str) -> bool:
    patterns = (*TOKENIZER_FILES, *MODEL_FILES, *_STALE_FILES, _HIDDEN_FILES)
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
