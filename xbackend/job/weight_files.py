"""Choose the weight files of a `save_pretrained` folder, as transformers or diffusers would."""

from collections.abc import Sequence
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.hub import read_json

_TRANSFORMERS_FILE = "model.safetensors"
_TRANSFORMERS_INDEX = f"{_TRANSFORMERS_FILE}.index.json"
_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
_DIFFUSERS_INDEX = f"{_DIFFUSERS_FILE}.index.json"
#: What transformers wrote before safetensors, and reads if a folder has nothing else.
PICKLED_FILE = "pytorch_model.bin"
_PICKLED_INDEX = f"{PICKLED_FILE}.index.json"
#: The release that wrote checkpoint format 1 read the first of these files that exists, regardless of the config.
_FORMAT_1_SEARCH_ORDER = (_TRANSFORMERS_FILE, _TRANSFORMERS_INDEX, _DIFFUSERS_FILE, _DIFFUSERS_INDEX)


def find_weight_files(folder: Path, *, format_1: bool) -> list[Path]:
    """Return the weight files that transformers or diffusers would load from `folder`.

    A folder that was saved into twice can also contain stale files, which must not be read.
    """
    if format_1:
        files = _find_first_of(folder, _FORMAT_1_SEARCH_ORDER)
        if files is not None:
            return files

    files = find_transformers_files(folder)
    if files is None:
        files = _find_diffusers_files(folder)
    if files is None:
        files = _find_first_of(folder, (PICKLED_FILE, _PICKLED_INDEX))
    if files is None:
        raise InputError(
            f"{folder} has no {_TRANSFORMERS_FILE}, {PICKLED_FILE} or {_DIFFUSERS_FILE}, nor an index of one. For "
            "weights in another format, load the model with its library and call save_pretrained. For the model that "
            'is trained, model.init = "random" starts from scratch.'
        )
    return files


def find_transformers_files(folder: Path) -> list[Path] | None:
    """Return the safetensors files that transformers would load, or None if the folder has none.

    A file that the config names in `transformers_weights` comes first, then the single file, then the shard index.
    """
    config = folder / "config.json"
    if config.is_file():
        named_file = read_json(config).get("transformers_weights")
        if named_file:
            return _expand_shard_index(folder / str(named_file))

    return _find_first_of(folder, (_TRANSFORMERS_FILE, _TRANSFORMERS_INDEX))


def _find_first_of(folder: Path, names: Sequence[str]) -> list[Path] | None:
    """Return the weight files of the first of `names` that exists, each a file or an index, or None if none does."""
    for name in names:
        if (folder / name).exists():
            return _expand_shard_index(folder / name)
    return None


def _find_diffusers_files(folder: Path) -> list[Path] | None:
    """Return the files that diffusers would load, or None if the folder has none.

    The shard index comes before the single file, unless all its shards are gone, which means that it is stale.
    """
    single_file = folder / _DIFFUSERS_FILE
    index = folder / _DIFFUSERS_INDEX
    if index.exists():
        shards = _expand_shard_index(index)
        if not single_file.exists() or any(shard.exists() for shard in shards):
            return shards
    if single_file.exists():
        return [single_file]
    return None


def _expand_shard_index(path: Path) -> list[Path]:
    """Return the shards that `path` lists if it is an index, or else the file itself."""
    if path.suffix != ".json":
        return [path]
    index = read_json(path)
    try:
        return sorted({path.parent / name for name in index["weight_map"].values()})
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Download or copy it again.") from None
