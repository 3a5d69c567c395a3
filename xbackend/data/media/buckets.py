"""Which clips a file gives, and at which size and length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xbackend.data.media.decode import Probe
from xbackend.data.media.rows import Row
from xbackend.job.diffusion_shapes import (
    aspect_distance,
    frame_choices,
    frame_rate,
    size_choices,
    sizes_follow_files,
    sizes_within,
    stated_shapes,
)
from xbackend.job.schema import Data
from xbackend.spec.diffusion import DiffusionRules, Shape

#: Where the job states no size, a file's sides are enlarged by no more than this, if the model has a size that small.
_MOST_ENLARGEMENT = 1.2


class Unusable(Exception):
    """A file gives no sample. The message says why."""


@dataclass(frozen=True, slots=True)
class Clip:
    """Pixels to encode."""

    file: str
    probe: Probe
    shape: Shape
    #: The moment of its first frame, the gap between two, and the moment that none may pass.
    start: float = 0
    gap: float = 1
    end: float = 0
    #: Whether those are seconds, or indices of the file's own frames.
    in_seconds: bool = False
    stretch: bool = False

    @property
    def moments(self) -> list[float]:
        return [min(self.start + index * self.gap, self.end) for index in range(self.shape.frames)]

    @property
    def content(self) -> tuple[object, ...]:
        """All that decides its pixels, and not the file's name."""
        return self.probe.digest, *self.shape, self.start, self.gap, self.end, self.in_seconds, self.stretch


@dataclass(frozen=True, slots=True)
class Example:
    clip: Clip
    caption: str
    #: The frame that it starts from, for a model that takes one.
    image: Clip | None = None


@dataclass(frozen=True, slots=True)
class _Timeline:
    """The frames that a file offers at the job's rate. The fields are those of `Clip`."""

    count: int
    start: float = 0
    gap: float = 1
    in_seconds: bool = False


class Buckets:
    def __init__(self, data: Data, rules: DiffusionRules) -> None:
        self._data = data
        self._rules = rules
        self._sizes = size_choices(data, rules)
        self._lengths = frame_choices(data, rules)
        self._video_lengths = [length for length in self._lengths if length > 1]
        self._stated_shapes = stated_shapes(data)
        self._rate = frame_rate(data, rules)
        self._smaller_sizes = _smaller_sizes(rules) if sizes_follow_files(data, rules) else []

    def examples(self, row: Row, probes: Mapping[str, Probe]) -> list[Example]:
        """Raises Unusable with all that is wrong with the row."""
        if row.problem:
            raise Unusable(row.problem)
        found, image = probes[row.file], row.image if self._rules.needs_image else None
        captions = row.captions or ([] if self._data.default_caption is None else [self._data.default_caption])
        problems = [found.problem]
        if not captions:
            problems.append("it has no caption")
        if image and probes[image].problem:
            problems.append(f"its image {image} cannot be used: {probes[image].problem}")
        try:
            clips = [] if found.problem else self._clips(row, found)
        except Unusable as error:
            problems.insert(0, str(error))
        if any(problems):
            raise Unusable("; ".join(filter(None, problems)))
        examples = []
        for clip in clips:
            first = None
            if image:
                first = Clip(image, probes[image], clip.shape._replace(frames=1), stretch=clip.stretch)
            elif self._rules.needs_image:
                first = replace(clip, shape=clip.shape._replace(frames=1))
            examples += [Example(clip, self._data.caption_prefix + caption, first) for caption in captions]
        return examples

    def _clips(self, row: Row, found: Probe) -> list[Clip]:
        stretch = self._data.fit == "stretch"
        key = "data.sizes" if self._stated_shapes else "data.frames"
        if not found.seconds:
            if 1 not in self._lengths:
                raise Unusable(f"it is an image, but {key} has no bucket of 1 frame")
            return [Clip(row.file, found, shape, stretch=stretch) for shape in self._shapes(found, lengths=[1])]
        if not self._video_lengths:
            cause = f"{key} has no bucket above 1 frame" if self._rules.frame_step else "the model takes images only"
            raise Unusable(f"it is a video, but {cause}")
        timeline = self._timeline(found, row.span, self._rate)
        is_spread = self._data.clip_mode == "spread"
        if self._data.short_clips == "spread" and timeline.count < self._video_lengths[0]:
            timeline = self._timeline(found, row.span, rate=None)
            is_spread = True
        end = timeline.start + (timeline.count - 1) * timeline.gap
        clips = []
        for shape in self._shapes(found, self._lengths_for(timeline.count)):
            stride = max(timeline.count // shape.frames, 1) if is_spread else 1
            clips += [
                Clip(
                    row.file,
                    found,
                    shape,
                    start=timeline.start + first * timeline.gap,
                    gap=stride * timeline.gap,
                    end=end,
                    in_seconds=timeline.in_seconds,
                    stretch=stretch,
                )
                for first in self._first_frames(timeline.count, shape.frames)
            ]
        return clips

    def _timeline(self, found: Probe, span: tuple[int, int | None], rate: float | None) -> _Timeline:
        first = span[0] + self._data.skip_frames
        stop = found.frames if span[1] is None else min(span[1], found.frames)
        if first >= found.frames:
            raise Unusable(f"its clip starts at frame {first}, but it has {found.frames} frames")
        count = max(stop - first, 0)
        if not rate:
            return _Timeline(count, start=float(first), gap=1.0)
        own_gap = found.seconds / found.frames
        if self._data.fps_mode == "stride":
            # Rounded twice, so that a container's rounded timestamps do not decide a tie such as 60 / 24.
            stride = max(round(round(1 / own_gap / rate, 2)), 1)
            return _Timeline(math.ceil(count / stride), start=float(first), gap=float(stride))
        gap = 1 / rate
        # A little into each frame, and rounded to the nearest count, since containers round their timestamps.
        start = first * own_gap + min(own_gap, gap) / 4
        return _Timeline(round(count * own_gap * rate), start=start, gap=gap, in_seconds=True)

    def _lengths_for(self, count: int) -> list[int]:
        """The lengths that a video of `count` frames may have."""
        lengths = self._video_lengths
        if count >= lengths[0]:
            return [length for length in lengths if length <= count]
        if count and self._data.short_clips in ("pad", "spread"):
            return lengths[:1]
        step = self._rules.frame_step or 1
        if count > step and self._data.short_clips == "shorten":
            return [count - (count - 1) % step]
        rate = f" at {self._rate:g} fps" if self._rate else ""
        raise Unusable(f"it is too short: it has {count} frames{rate}, and the shortest bucket takes {lengths[0]}")

    def _first_frames(self, count: int, length: int) -> list[int]:
        spare = max(count - length, 0)
        if self._data.clip_mode == "single_middle":
            return [spare // 2]
        if self._data.clip_mode == "multiple_overlapping":
            clips = math.ceil(count / length)
            return [round(spare * index / max(clips - 1, 1)) for index in range(clips)]
        return [0]

    def _shapes(self, found: Probe, lengths: Sequence[int]) -> list[Shape]:
        """The buckets that a file goes to: one for each resolution."""
        if self._stated_shapes:
            own = (found.width, found.height)
            filled = [shape for shape in self._stated_shapes if shape.frames in lengths]
            if not filled:  # It is shortened.
                shortest = [shape for shape in self._stated_shapes if shape.frames == self._video_lengths[0]]
                filled = [shape._replace(frames=lengths[0]) for shape in shortest]
            return [min(filled, key=lambda shape: (aspect_distance((shape.width, shape.height), own), -shape.frames))]
        sizes = [self._size(found, group) for group in self._sizes]
        return [Shape(max(lengths), height, width) for width, height in sizes]

    def _size(self, found: Probe, largest: list[tuple[int, int]]) -> tuple[int, int]:
        for sizes in (largest, *self._smaller_sizes):
            size = min(sizes, key=lambda size: _distance(size, found))
            if enlargement(size, found) <= _MOST_ENLARGEMENT:
                break
        return size


def _smaller_sizes(rules: DiffusionRules) -> list[list[tuple[int, int]]]:
    """Groups of sizes, each of half the area of the one before, down to a single token."""
    groups = []
    area = rules.native.width * rules.native.height / 2
    while area >= rules.side_multiple**2:
        groups.append(sizes_within(area, rules))
        area /= 2
    return groups


def enlargement(size: tuple[int, int], found: Probe) -> float:
    """The factor by which a file's sides are scaled to cover `size`."""
    return max(size[0] / found.width, size[1] / found.height)


def _distance(size: tuple[int, int], found: Probe) -> tuple[float, float]:
    """By aspect, and between sizes of one aspect by area."""
    area = size[0] * size[1] / (found.width * found.height)
    return aspect_distance(size, (found.width, found.height)), abs(math.log(area))
