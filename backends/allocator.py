"""Parses, validates and translates the settings of torch's caching allocators on CUDA and Ascend.

An allocator reads its settings from a variable such as PYTORCH_CUDA_ALLOC_CONF, in the form
"expandable_segments:True,max_split_size_mb:512". A job file has the same settings in `backend.allocator` and
`backend.expandable_segments`, under either platform's names. This module converts in both directions.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from xbackend.errors import InputError, suggest
from xbackend.spec.intents import Intents

#: Maps a setting's name to its value as text, such as {"max_split_size_mb": "512"}.
AllocatorSettings = dict[str, str]

#: The settings that have the same name on both platforms.
_SHARED_SETTINGS = (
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

#: Each row is one setting, with its name on every platform that has it.
_SETTINGS: tuple[dict[str, str], ...] = (
    *({"cuda": key, "ascend": key} for key in _SHARED_SETTINGS),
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


class TranslatedSettings(NamedTuple):
    """A job's allocator settings under one platform's names."""

    settings: AllocatorSettings
    #: A message for the user about each setting that was renamed or dropped.
    notes: list[str]


class _ValueRule(NamedTuple):
    """The values that a setting takes."""

    #: A regular expression for the value's text.
    pattern: str
    #: The same in words, for a message.
    description: str


_FLAG = _ValueRule(r"True|False", "true or false")
_WHOLE_NUMBER = _ValueRule(r"\d+", "a whole number")
_SPECIAL_VALUE_RULES = {
    "garbage_collection_threshold": _ValueRule(r"0\.\d*[1-9]\d*", "a number strictly between 0 and 1"),
    "per_process_memory_fraction": _ValueRule(r"0\.\d+|1(\.0)?", "a number from 0 to 1"),
    # Either one number, or a bracketed list of SIZE:DIVISIONS pairs in which a SIZE of ">" means all larger sizes.
    "roundup_power2_divisions": _ValueRule(
        r"\d+|\[(\d+|>):\d+(,(\d+|>):\d+)*\]", 'a number or a list like "[256:1,>:8]"'
    ),
    "backend": _ValueRule(r"native|cudaMallocAsync", '"native" or "cudaMallocAsync"'),
    "page_size": _ValueRule(r"1g", '"1g"'),
    "base_addr_aligned_kb": _ValueRule(r"\d|1[0-6]", "a whole number from 0 to 16"),
}


def _index_by_name() -> dict[str, dict[str, str]]:
    """Return the rows of `_SETTINGS`, each under every name that it has on some platform."""
    rows = {}
    for row in _SETTINGS:
        for name in row.values():
            rows[name] = row
    return rows


#: For example, `_PLATFORM_NAMES["pinned_mem_register"]["cuda"]` is "pinned_use_cuda_host_register".
_PLATFORM_NAMES = _index_by_name()


def _find_value_rule(key: str) -> _ValueRule:
    """Return the rule for a setting's value. Sizes and thread counts are whole numbers, and the default is a flag."""
    if key in _SPECIAL_VALUE_RULES:
        return _SPECIAL_VALUE_RULES[key]
    if key.endswith(("_mb", "_register_threads")):
        return _WHOLE_NUMBER
    return _FLAG


def find_setting_problems(settings: AllocatorSettings, platform: str) -> Iterator[str]:
    """Describe each setting of an environment variable that the platform's allocator would refuse."""
    for key, value in settings.items():
        name_on_platform = _PLATFORM_NAMES.get(key, {}).get(platform)
        if name_on_platform != key:
            yield f"the allocator has no setting {key}"
            continue

        rule = _find_value_rule(key)
        if not re.fullmatch(rule.pattern, value):
            # A variable spells a flag as Python does, and a job file as TOML does.
            expected = "True or False" if rule is _FLAG else rule.description
            yield f"{key} must be {expected}"


def translate_settings(intents: Intents, platform: str) -> TranslatedSettings:
    """Return the allocator settings in a job's `[backend]` table under the platform's names.

    The result has `expandable_segments` only if the job sets it. Raises InputError for an unknown key or a bad value.
    """
    settings = {}
    notes = []
    for key, value in intents.allocator.items():
        if key not in _PLATFORM_NAMES:
            raise InputError(f"unknown key backend.allocator.{key}. {suggest(key, _PLATFORM_NAMES)}")
        rule = _find_value_rule(key)
        if not re.fullmatch(rule.pattern, str(value)):
            raise InputError(f"backend.allocator.{key} is {value!r}, but must be {rule.description}.")

        name = _PLATFORM_NAMES[key].get(platform)
        if name is None:
            notes.append(f"dropped backend.allocator.{key}: the {platform} allocator has no such setting")
            continue
        if name != key:
            notes.append(f"changed backend.allocator.{key} to {name}, its name on {platform}")
        settings[name] = str(value)

    if intents.expandable_segments is not None:
        settings["expandable_segments"] = str(intents.expandable_segments)
    return TranslatedSettings(settings, notes)


def parse_allocator_variable(text: str) -> dict[str, object]:
    """Parse the value of an allocator's variable into the `[backend]` keys `expandable_segments` and `allocator`.

    For example, "expandable_segments:True,page_size:1g" gives
    `{"expandable_segments": True, "allocator": {"page_size": "1g"}}`. A key that the text does not set is None.

    Raises ValueError for text with no settings, with an unknown one, or with a bad value for `expandable_segments`. The
    error's text completes the sentence "NAME=VALUE must be".
    """
    settings = parse_settings(text)
    unknown_keys = settings.keys() - _PLATFORM_NAMES.keys()
    if not settings or unknown_keys:
        raise ValueError("key:value pairs of the allocator's settings")

    expandable_segments = None
    if "expandable_segments" in settings:
        value = settings.pop("expandable_segments")
        if value not in ("True", "False"):
            raise ValueError("a list of settings in which expandable_segments is True or False")
        expandable_segments = value == "True"
    return {"expandable_segments": expandable_segments, "allocator": settings or None}


def parse_settings(text: str) -> AllocatorSettings:
    """Split a variable's text into its `key:value` pairs. A value in brackets may have commas of its own.

    For example, "a:1,b:[256:1,>:8]" gives `{"a": "1", "b": "[256:1,>:8]"}`.
    """
    bracketed_value = r"\[[^\]]*\]"
    plain_value = r"[^,]*"
    pairs = re.findall(rf"(\w+):({bracketed_value}|{plain_value})", text.replace(" ", ""))
    return dict(pairs)


def format_settings(settings: AllocatorSettings) -> str:
    """Join the settings into the text of a variable."""
    return ",".join(f"{key}:{value}" for key, value in sorted(settings.items()))
