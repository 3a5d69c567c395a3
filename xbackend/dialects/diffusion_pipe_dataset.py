"""diffusion-pipe's dataset file: its directories, and the buckets that their files go to."""

import math
from typing import Any

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, Known, derived, usual
from xbackend.dialects.settings import Settings, Table

_SPACING = ("min-ar", "max-ar", "num-ar-buckets")
#: Upstream rounds aspect ratios to so many digits.
_DIGITS = 3
_TABLE = Table(
    no_effect={
        "the buckets are given another way": "*min-ar *max-ar *num-ar-buckets *ar-buckets *resolutions "
        "*frame-buckets *enable-ar-bucket",
        "samples are shuffled in every epoch": "*shuffle-metadata",
        "the cache sees a changed caption": "*online-captions",
        "it only serves the shuffling of tags": "*cache-shuffle-delimiter",
    },
    unsupported={
        "a caption's tags keep their order": "*shuffle-tags *cache-shuffle-num",
        "the loss has no mask": "*mask-path *default-mask-file",
        "no model here takes a control image": "*control-path",
        "an epoch has all the samples": "subsample-ratio",
    },
    neutral={"subsample-ratio": "1 1.0 0"},
)


def put_folder_rules(draft: Draft) -> None:
    """How upstream reads a directory, whatever the dataset file says."""
    draft.put("data.subfolders", usual(False, "upstream reads a directory's top level"))
    draft.put("data.folder_repeats", usual(False, "upstream repeats by num_repeats alone"))
    draft.put("data.folder_manifests", usual(False, "upstream reads no metadata.csv"))
    draft.put("data.captions_json", usual("only", "beside a captions.json, upstream reads no caption file"))
    draft.put("data.empty_captions", usual("keep", "upstream trains on an empty caption file"))
    draft.put("data.last_batch", usual("drop", "upstream cuts each bucket down to whole global batches"))
    draft.put("data.max_skipped", usual(1.0, "upstream goes on without any file that it cannot use"))


def read_dataset(keys: Settings, draft: Draft) -> None:
    directories = _Directories(keys, draft)
    _put_paths(keys, draft)
    draft.put("data.caption_prefix", directories.shared("caption-prefix", values.text))
    skips = directories.shared("skip-empty-caption", values.switch, True)
    if skips is not None and not skips.value:
        draft.put("data.default_caption", skips.instead(""))
    shapes = directories.shared("size-buckets", lambda value: _rows(value, 3))
    if shapes:
        _put_size_buckets(draft, shapes)
    elif not keys.has("*size-buckets"):
        _put_resolutions(directories, draft)
        _put_frame_buckets(directories, draft)
    keys.finish(_TABLE)


class _Directories:
    """The `[[directory]]` tables, each of which may override a top-level key."""

    def __init__(self, keys: Settings, draft: Draft) -> None:
        self._keys = keys
        self._draft = draft
        self._prefixes = [name.removesuffix("path") for name in keys.left("directory.*.path")]

    def shared(self, name: str, kind: values.Kind, default: Any = None) -> Known | None:
        """A job has one value for all its paths, so the directories must come to the same."""
        found = self._keys.take(f"directory.0.{name} {name}", kind, default)
        others = [self._keys.take(f"{prefix}{name} {name}", kind, default) for prefix in self._prefixes]
        self._keys.take(name, kind)
        if len({repr(None if other is None else other.value) for other in others}) > 1:
            place = next((other.origin.place for other in others if other is not None and other.origin.place), None)
            message = f"the directories differ in {name.replace('-', '_')}, and a job has one for all"
            self._draft.unsettle(name.replace("-", "_"), message, place)
        return found


def _put_paths(keys: Settings, draft: Draft) -> None:
    paths = []
    for name in keys.left("directory.*.path"):
        folder = keys.take(name, values.path, key="data.path")
        repeats = keys.take(f"{name.removesuffix('path')}num-repeats num-repeats", values.count, 1)
        if folder:
            paths.append(folder.instead({"path": folder.value, "repeats": repeats.value if repeats else 1}))
    keys.take("num-repeats", values.count)
    if paths:
        draft.put("data.path", paths[0].instead([known.value for known in paths]))


def _put_size_buckets(draft: Draft, shapes: Known) -> None:
    """Each is a width, a height and a length. Upstream rounds them to what the model takes, and adds none."""
    family = draft.get("model.family")
    if family is None:
        return
    rules = common.rules_of(family)
    step = rules.side_multiple
    sizes = []
    for width, height, length in shapes.value:
        if length > 1 and rules.frame_step is None:
            continue
        frames = common.valid_frames(draft, shapes, int(length))
        size = f"{round(width / step) * step}x{round(height / step) * step}"
        # The user's own data.frames takes the place of the lengths.
        sizes.append(size if "data.frames" in draft.given.keys else f"{size}x{frames}")
    draft.put("data.sizes", shapes.instead(list(dict.fromkeys(sizes))))


def _put_resolutions(directories: _Directories, draft: Draft) -> None:
    sides = directories.shared("resolutions", lambda value: [round(math.sqrt(w * h)) for w, h in _rows(value, 2)])
    draft.put("data.resolutions", sides)
    if sides and draft.get("model.family") == "hidream" and max(sides.value) < 1024:
        draft.say("warning", "HiDream is known to degrade when it is trained below 1024 pixels", sides)
    if sides is None:
        draft.unsettle("data.resolutions", "the dataset file has neither resolutions nor size_buckets", None)
    keeps_shapes = directories.shared("enable-ar-bucket", values.switch, False)
    ratios: Known | None = usual([1.0], "without enable_ar_bucket, every bucket is square")
    if keeps_shapes:
        ratios = directories.shared("ar-buckets", _ratios)
        ratios = ratios or _spaced(*(directories.shared(name, values.number) for name in _SPACING))
    if "data.sizes" in draft.given.keys:
        return
    draft.put("data.aspect_ratios", ratios)
    if ratios is None:
        draft.unsettle("data.aspect_ratios", "enable_ar_bucket is on, but no ratios are given", None)


def _put_frame_buckets(directories: _Directories, draft: Draft) -> None:
    """Upstream always has a bucket for images, and a model of images uses no other."""
    frames = directories.shared("frame-buckets", lambda value: sorted({1, *map(int, values.numbers(value))}), [1])
    family = draft.get("model.family")
    if frames and family and common.rules_of(family).frame_step is None:
        frames = frames.instead([1])
    common.put_frames(draft, frames)


def _rows(value: values.Value, width: int) -> list[list[float]]:
    """A number stands for a row of itself."""
    items = values.as_it_is(value)
    rows = [
        values.numbers(values.Value("", item if isinstance(item, list) else [item] * width, value.place))
        for item in (items if isinstance(items, list) else [])
    ]
    if not rows or any(len(row) != width or not 0 < min(row) <= max(row) < 1e5 for row in rows):
        raise ValueError(f"a list of positive numbers, or of lists of {width}")
    return rows


def _ratios(value: values.Value) -> list[float]:
    """Each is a number, or a width and a height."""
    pairs = zip(values.as_it_is(value), _rows(value, 2), strict=True)
    return [round(w / h if isinstance(item, list) else w, _DIGITS) for item, (w, h) in pairs]


def _spaced(low: Known | None = None, high: Known | None = None, count: Known | None = None) -> Known | None:
    if not (low and high and count) or min(low.value, high.value, count.value) < 0:
        return None
    steps = int(min(count.value, 100))
    ratios = [round(low.value * (high.value / low.value) ** (i / max(steps - 1, 1)), _DIGITS) for i in range(steps)]
    return derived(ratios, "from min_ar to max_ar, in equal steps of their logarithm", count)
