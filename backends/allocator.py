"""The settings of torch's caching allocators, which CUDA and Ascend name differently."""

import re
from collections.abc import Iterator

from xbackend.errors import InputError, suggest
from xbackend.spec.backend import Environment
from xbackend.spec.intents import Intents

_SHARED = (
    "expandable_segments",
    "max_split_size_mb",
    "garbage_collection_threshold",
    "roundup_power2_divisions",
    "max_non_split_rounding_mb",
    "large_segment_size_mb",
    "per_process_memory_fraction",
    "pinned_use_background_threads",
    "pinned_max_round_threshold_mb",
    "pinned_max_cached_size_mb",
    "pinned_reserve_segment_size_mb",
)

#: One row per setting: its name on each platform that has it.
_SETTINGS: tuple[dict[str, str], ...] = (
    *({"cuda": key, "ascend": key} for key in _SHARED),
    {"cuda": "release_lock_on_cudamalloc", "ascend": "release_lock_on_npumalloc"},
    {"cuda": "throw_on_cudamalloc_oom", "ascend": "throw_on_npumalloc_oom"},
    {"cuda": "pinned_use_cuda_host_register", "ascend": "pinned_mem_register"},
    {"cuda": "backend"},
    {"cuda": "graph_capture_record_stream_reuse"},
    {"cuda": "pinned_num_register_threads"},
    {"cuda": "pinned_free_catch_all"},
    {"ascend": "base_addr_aligned_kb"},
    {"ascend": "page_size"},
    {"ascend": "segment_size_mb"},
    {"ascend": "multi_stream_lazy_reclaim"},
    {"ascend": "pin_memory_expandable_segments"},
)
_BY_NAME = {name: row for row in _SETTINGS for name in row.values()}

#: The pattern that a value's text must match, and the same in words. Settings not listed are whole numbers.
_FLAG = (r"True|False", "true or false")
_VALUES = {
    "garbage_collection_threshold": (r"0\.\d*[1-9]\d*", "a number strictly between 0 and 1"),
    "per_process_memory_fraction": (r"0\.\d+|1(\.0)?", "a number from 0 to 1"),
    "roundup_power2_divisions": (r"\d+|\[(\d+|>):\d+(,(\d+|>):\d+)*\]", 'a number or a list like "[256:1,>:8]"'),
    "backend": (r"native|cudaMallocAsync", '"native" or "cudaMallocAsync"'),
    "page_size": (r"1g", '"1g"'),
    "base_addr_aligned_kb": (r"\d|1[0-6]", "a whole number from 0 to 16"),
}

Settings = dict[str, str]


def _values_of(key: str) -> tuple[str, str]:
    return _VALUES.get(key, (r"\d+", "a whole number") if key.endswith(("_mb", "_register_threads")) else _FLAG)


def problems_of(settings: Settings, platform: str) -> Iterator[str]:
    """Of the settings in a variable."""
    for key, value in settings.items():
        if _BY_NAME.get(key, {}).get(platform) != key:
            yield f"the allocator has no setting {key}"
        elif not re.fullmatch(_values_of(key)[0], value):
            yield f"{key} must be {_values_of(key)[1].replace('true or false', 'True or False')}"


def allocator_settings(intents: Intents, platform: str, environment: Environment) -> Settings:
    """The job's allocator settings in `platform`'s names. Expandable segments are there only if the job says."""
    settings = {}
    for key, value in intents.allocator.items():
        if key not in _BY_NAME:
            raise InputError(f"unknown key backend.allocator.{key}. {suggest(key, _BY_NAME)}")
        pattern, expected = _values_of(key)
        if not re.fullmatch(pattern, str(value)):
            raise InputError(f"backend.allocator.{key} is {value!r}, but must be {expected}.")
        name = _BY_NAME[key].get(platform)
        if name is None:
            environment.notes.append(f"dropped backend.allocator.{key}: the {platform} allocator has no such setting")
            continue
        if name != key:
            environment.notes.append(f"changed backend.allocator.{key} to {name}, its name on {platform}")
        settings[name] = str(value)
    if intents.expandable_segments is not None:
        settings["expandable_segments"] = str(intents.expandable_segments)
    return settings


def split_settings(text: str) -> Settings:
    return dict(re.findall(r"(\w+):(\[[^\]]*\]|[^,]*)", text.replace(" ", "")))


def read_settings(text: str) -> dict[str, object]:
    """The intents of a variable's `key:value` pairs."""
    pairs: dict[str, object] = dict(split_settings(text))
    if not pairs or pairs.keys() - _BY_NAME.keys():
        raise ValueError("key:value pairs of the allocator's settings")
    expandable = pairs.pop("expandable_segments", None)
    return {"expandable_segments": expandable and expandable == "True", "allocator": pairs or None}


def format_settings(settings: Settings) -> str:
    return ",".join(f"{key}:{value}" for key, value in sorted(settings.items()))
