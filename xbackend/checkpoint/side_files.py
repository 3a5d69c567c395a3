"""The files beside a model's weights that stay true once it is trained, in a folder or on the hub.

They are allowed by list, since a model's folder also holds stale weights, a trainer's state and private files.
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

TOKENIZER_FILES = (
    *(TOKENIZER_CONFIG, "tokenizer.json", "tokenizer.*.json", "special_tokens_map.json", "added_tokens.json"),
    *("*.model", "tokenizer.model.v*", "*.tiktoken", "*.spm", "tekken.json", "vocab.*", "merges.txt", "bpe.codes"),
    *("chat_template*", "*.jinja", "additional_chat_templates/*.jinja", "tokenization_*.py"),
)
LICENCE_FILES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "*_LICENSE*", "NOTICE*", "Notice*", "USE_POLICY*", "COPYING*")
MODEL_FILES = (
    *(GENERATION_CONFIG, "*processor_config.json", "configuration.json", "configuration_*.py", "modeling_*.py"),
    *LICENCE_FILES,
)
#: What describes the source's weights or their training, and so would be wrong beside other weights.
_STALE_FILES = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.onnx", "*.gguf", "*.tflite"),
    *("*.index.json", CONFIG, "params.json", "adapter_config.json", "README*", "trainer_state.json", "*_results.json"),
)


def folder_with(location: str, patterns: Sequence[str]) -> Path | None:
    """The folder of an absolute path or a hub name, with its files that match. None if it cannot be reached."""
    try:
        folder = fetch("model.source", location, CONFIG, *patterns)
    except InputError:
        # Offline, the hub's client refuses a download that lacks any matching file, such as a licence.
        cached = cached_file(location, TOKENIZER_CONFIG) or cached_file(location, CONFIG)
        if cached is None:
            return None
        note(f"the hub did not give {location}, so exports carry only those of its files that are on this machine")
        return cached.parent
    return folder if folder.is_dir() else None


def copy_files(source: Path, patterns: Sequence[str], target: Path) -> None:
    """Byte for byte. A link, as in the hub's cache, becomes a file."""
    for pattern in patterns:
        for file in source.glob(pattern):
            if file.is_file() and not file.name.startswith("."):
                copy = target / file.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


def unknown_files(source: Path) -> list[str]:
    """The names of a model's files that are neither carried into exports nor known to be stale there."""
    known = (*TOKENIZER_FILES, *MODEL_FILES, *_STALE_FILES, ".*")
    names = sorted(file.name for file in source.iterdir() if file.is_file())
    return [name for name in names if not any(fnmatch.fnmatchcase(name, pattern) for pattern in known)]
