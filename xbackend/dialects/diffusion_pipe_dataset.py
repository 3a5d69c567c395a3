"""Import diffusion-pipe's dataset TOML: its directories, and the size and frame buckets of their files.

`diffusion_pipe.py` calls `read_dataset`. The file's keys are read like flags, by dotted and hyphenated name, so the
first `[[directory]]` table has `directory.0.path`.
"""

import math

from xbackend.dialects import diffusion_models
from xbackend.dialects.draft import JobDraft, SourcedValue, derived_value, trainer_default
from xbackend.dialects.settings import Settings, UnmappedFlags
from xbackend.dialects.values import (
    ConfigValue,
    Converter,
    Setting,
    as_any,
    as_bool,
    as_float,
    as_floats,
    as_ints,
    as_path,
    as_positive_int,
    as_text,
)

#: The trainer rounds aspect ratios to this many digits.
_RATIO_DIGITS = 3
#: `num_ar_buckets` is capped at this.
_MAX_RATIOS = 100
#: Every number in a list of sizes or ratios must be below this.
_MAX_SIDE = 100_000
_HIDREAM_RESOLUTION = 1024
_UNMAPPED = UnmappedFlags(
    no_effect={
        "other keys define the buckets": (
            "*min-ar",
            "*max-ar",
            "*num-ar-buckets",
            "*ar-buckets",
            "*resolutions",
            "*frame-buckets",
            "*enable-ar-bucket",
        ),
        "samples are shuffled in every epoch": "*shuffle-metadata",
        "the cache detects changed captions": "*online-captions",
        "it only affects tag shuffling": "*cache-shuffle-delimiter",
    },
    unsupported={
        "a caption's tags keep their order": ("*shuffle-tags", "*cache-shuffle-num"),
        "the loss has no mask": ("*mask-path", "*default-mask-file"),
        "no model here takes a control image": "*control-path",
        "an epoch has all the samples": "subsample-ratio",
    },
    neutral_values={"subsample-ratio": ("1", "1.0", "0")},
)


class _Directories:
    """The `[[directory]]` tables, each of which may override a top-level key of the file."""

    def __init__(self, dataset: Settings, draft: JobDraft) -> None:
        self._dataset = dataset
        self._draft = draft
        #: The start of each table's keys, such as `directory.0.`.
        self._prefixes = [name.removesuffix("path") for name in dataset.list_unread("directory.*.path")]

    def read_paths(self) -> SourcedValue | None:
        """Return the job's `data.path`: each directory with its repeats."""
        entries = []
        for prefix in self._prefixes:
            folder = self._dataset.read(f"{prefix}path", as_path, key="data.path")
            stated_repeats = self._dataset.read((f"{prefix}num-repeats", "num-repeats"), as_positive_int)
            if folder:
                repeats = stated_repeats.value if stated_repeats else 1
                entries.append(folder.with_value({"path": folder.value, "repeats": repeats}))

        # The top-level key counts as read even where every directory overrides it.
        self._dataset.read("num-repeats", as_positive_int)
        if not entries:
            return None
        return entries[0].with_value([entry.value for entry in entries])

    def read_shared(self, name: str, convert: Converter, *, default: ConfigValue = None) -> SourcedValue | None:
        """Return a key's value for the first directory, falling back on the top-level key and then on `default`.

        A job has one such value for all of its paths, so an error is recorded if the directories differ.
        """
        first = self._dataset.read((f"directory.0.{name}", name), convert, default=default)

        distinct_values = set()
        places = []
        for prefix in self._prefixes:
            own = self._dataset.read((f"{prefix}{name}", name), convert, default=default)
            distinct_values.add(None if own is None else repr(own.value))
            if own is not None and own.location:
                places.append(own.location)
        self._dataset.read(name, convert)

        if len(distinct_values) > 1:
            spelling = name.replace("-", "_")
            message = f"the directories differ in {spelling}, and a job has one for all"
            self._draft.add_error(spelling, message, places[0] if places else None)
        return first


def put_directory_defaults(draft: JobDraft) -> None:
    """Set the keys that reproduce how diffusion-pipe reads a directory, which its dataset file cannot change."""
    draft.put_default("data.subfolders", False, "upstream reads a directory's top level")
    draft.put_default("data.folder_repeats", False, "upstream repeats by num_repeats alone")
    draft.put_default("data.folder_manifests", False, "upstream reads no metadata.csv")
    draft.put_default("data.captions_json", "only", "beside a captions.json, upstream reads no caption file")
    draft.put_default("data.empty_captions", "keep", "upstream trains on an empty caption file")
    draft.put_default("data.last_batch", "drop", "upstream cuts each bucket down to whole global batches")
    draft.put_default("data.max_skipped", 1.0, "upstream goes on without any file that it cannot use")


def read_dataset(dataset: Settings, draft: JobDraft) -> None:
    """Put the dataset file's paths, caption settings and buckets into the job."""
    directories = _Directories(dataset, draft)
    draft.put("data.path", directories.read_paths())
    draft.put("data.caption_prefix", directories.read_shared("caption-prefix", as_text))

    skips_uncaptioned = directories.read_shared("skip-empty-caption", as_bool, default=True)
    if skips_uncaptioned is not None and not skips_uncaptioned.value:
        draft.put("data.default_caption", skips_uncaptioned.with_value(""))

    size_buckets = directories.read_shared("size-buckets", _as_size_buckets)
    if size_buckets:
        _put_size_buckets(draft, size_buckets)
    elif not dataset.has("*size-buckets"):
        _read_resolutions(directories, draft)
        _read_aspect_ratios(directories, draft)
        _read_frame_buckets(directories, draft)
    dataset.report_unread(_UNMAPPED)


def _put_size_buckets(draft: JobDraft, buckets: SourcedValue) -> None:
    """Set `data.sizes`, rounded to sizes that the model accepts. An image model skips the video buckets."""
    family = draft.get("model.family")
    if family is None:
        return
    rules = diffusion_models.get_family_rules(family)
    multiple = rules.side_multiple

    sizes = []
    for width, height, length in buckets.value:
        if length > 1 and rules.frame_step is None:
            continue
        frames = diffusion_models.round_down_frames(draft, int(length), source=buckets)
        rounded_width = round(width / multiple) * multiple
        rounded_height = round(height / multiple) * multiple

        size = f"{rounded_width}x{rounded_height}"
        if not draft.is_set_by_user("data.frames"):  # The user's `data.frames` replaces the buckets' frame counts.
            size += f"x{frames}"
        if size not in sizes:
            sizes.append(size)
    draft.put("data.sizes", buckets.with_value(sizes))


def _read_resolutions(directories: _Directories, draft: JobDraft) -> None:
    """Set `data.resolutions`, or record an error if the file has none."""
    resolutions = directories.read_shared("resolutions", _as_resolutions)
    if resolutions is None:
        draft.add_error("data.resolutions", "the dataset file has neither resolutions nor size_buckets")
        return

    draft.put("data.resolutions", resolutions)
    if draft.get("model.family") == "hidream" and max(resolutions.value) < _HIDREAM_RESOLUTION:
        message = f"HiDream is known to degrade when it is trained below {_HIDREAM_RESOLUTION} pixels"
        draft.warn(message, resolutions.location)


def _read_aspect_ratios(directories: _Directories, draft: JobDraft) -> None:
    """Read the buckets' aspect ratios, which are listed, evenly spaced, or only the square."""
    ratios: SourcedValue | None
    if directories.read_shared("enable-ar-bucket", as_bool, default=False):
        ratios = directories.read_shared("ar-buckets", _as_aspect_ratios) or _read_spaced_ratios(directories)
    else:
        ratios = trainer_default([1.0], "without enable_ar_bucket, every bucket is square")

    if draft.is_set_by_user("data.sizes"):
        return
    if ratios is None:
        draft.add_error("data.aspect_ratios", "enable_ar_bucket is on, but no ratios are given")
    else:
        draft.put("data.aspect_ratios", ratios)


def _read_spaced_ratios(directories: _Directories) -> SourcedValue | None:
    """Return `num_ar_buckets` ratios from `min_ar` to `max_ar` in a geometric series, if all three are positive."""
    lowest = directories.read_shared("min-ar", as_float)
    highest = directories.read_shared("max-ar", as_float)
    bucket_count = directories.read_shared("num-ar-buckets", as_float)
    if lowest is None or highest is None or bucket_count is None:
        return None
    if min(lowest.value, highest.value, bucket_count.value) <= 0:
        return None

    count = int(min(bucket_count.value, _MAX_RATIOS))
    span = highest.value / lowest.value
    ratios = []
    for index in range(count):
        position = index / max(count - 1, 1)
        ratios.append(round(lowest.value * span**position, _RATIO_DIGITS))
    return derived_value(ratios, "from min_ar to max_ar, in equal steps of their logarithm", bucket_count)


def _read_frame_buckets(directories: _Directories, draft: JobDraft) -> None:
    """Read the buckets' lengths. An image model uses only the bucket of one frame."""
    frames = directories.read_shared("frame-buckets", _as_frame_buckets, default=[1])
    family = draft.get("model.family")
    if frames and family and diffusion_models.get_family_rules(family).frame_step is None:
        frames = frames.with_value([1])
    diffusion_models.put_frames(draft, frames)


def _as_frame_buckets(setting: Setting) -> list[int]:
    """Read the lengths, and add the bucket for images, which the trainer always has."""
    return sorted({1, *as_ints(setting)})


def _as_size_buckets(setting: Setting) -> list[list[float]]:
    """Read a width, a height and a length for each bucket."""
    return _as_rows(setting, row_length=3)


def _as_resolutions(setting: Setting) -> list[int]:
    """Read the side of a square for each item. A width and a height stand for the square of the same area."""
    return [round(math.sqrt(width * height)) for width, height in _as_rows(setting, row_length=2)]


def _as_aspect_ratios(setting: Setting) -> list[float]:
    """Read a list whose items are each a ratio, or a width and a height."""
    ratios = []
    rows = _as_rows(setting, row_length=2)
    for item, row in zip(as_any(setting), rows, strict=True):
        ratio = row[0] / row[1] if isinstance(item, list) else row[0]
        ratios.append(round(ratio, _RATIO_DIGITS))
    return ratios


def _as_rows(setting: Setting, *, row_length: int) -> list[list[float]]:
    """Read a list of rows of positive numbers. With rows of 2, [512, [640, 480]] gives [[512, 512], [640, 480]]."""
    error = ValueError(f"a list of positive numbers, or of lists of {row_length}")
    items = as_any(setting)
    if not isinstance(items, list) or not items:
        raise error

    rows = []
    for item in items:
        numbers = item if isinstance(item, list) else [item] * row_length
        rows.append(as_floats(Setting(setting.name, numbers, setting.location)))
    for row in rows:
        if len(row) != row_length or min(row) <= 0 or max(row) >= _MAX_SIDE:
            raise error
    return rows
