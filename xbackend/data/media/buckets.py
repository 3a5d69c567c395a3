"""Which clips a file gives, and at which size and length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xbackend.data.media.decode import Probe
from xbackend.data.media.listing import Row
from xbackend.job.media_checks import frame_choices, size_choices
from xbackend.job.schema import Data
from xbackend.spec.media import MediaRules, Shape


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


class Buckets:
    def __init__(self, data: Data, rules: MediaRules) -> None:
        self._data, self._rules = data, rules
        self._sizes, self._lengths = size_choices(data, rules), frame_choices(data, rules)

    def examples(self, row: Row, probes: Mapping[str, Probe]) -> list[Example]:
        """Raises Unusable with all that is wrong with the row."""
        found, image = probes[row.file], row.image if self._rules.needs_image else None
        captions = row.captions or ([] if self._data.default_caption is None else [self._data.default_caption])
        problems = [row.problem or found.problem, "it has no caption" * (not captions and not row.problem)]
        if image and probes[image].problem:
            problems.append(f"its image {image} cannot be used: {probes[image].problem}")
        try:
            frames, timings = (0, []) if found.problem else self._timings(found, row.span)
        except Unusable as error:
            problems.insert(0, str(error))
        if any(problems):
            raise Unusable("; ".join(filter(None, problems)))
        examples, stretch = [], self._data.fit == "stretch"
        for sizes in self._sizes:
            width, height = min(sizes, key=lambda size: _distance(size, found))
            for timing in timings:
                clip, first = Clip(row.file, found, Shape(frames, height, width), *timing, stretch), None
                if image:
                    first = Clip(image, probes[image], Shape(1, height, width), stretch=stretch)
                elif self._rules.needs_image:
                    first = Clip(row.file, found, Shape(1, height, width), *timing, stretch)
                examples += [Example(clip, self._data.caption_prefix + caption, first) for caption in captions]
        return examples

    def _timings(
        self, found: Probe, span: tuple[int, int | None]
    ) -> tuple[int, list[tuple[float, float, float, bool]]]:
        data, longer = self._data, [length for length in self._lengths if length > 1]
        if not found.seconds:
            if 1 not in self._lengths:
                raise Unusable("it is an image, but data.frames has no bucket of 1")
            return 1, [(0, 1, 0, False)]
        if not longer:
            cause = "data.frames has no bucket above 1" if self._rules.frame_step else "the model takes images only"
            raise Unusable(f"it is a video, but {cause}")
        first, stop = span[0], min(found.frames if span[1] is None else span[1], found.frames)
        if first >= found.frames:
            raise Unusable(f"its start_frame is {first}, but it has {found.frames} frames")
        origin, gap, count = float(first), 1.0, max(stop - first, 0)
        if data.fps:
            own, gap = found.seconds / found.frames, 1 / data.fps
            # A little into each frame, and rounded to the nearest count, since containers round their timestamps.
            origin, count = first * own + min(own, gap) / 4, round(count * own * data.fps)
        frames = max((length for length in longer if length <= count), default=longer[0])
        if count < frames and (data.short_clips == "skip" or not count):
            rate = f" at {data.fps:g} fps" if data.fps else ""
            raise Unusable(f"it is too short: it has {count} frames{rate}, and the shortest bucket takes {frames}")
        spare, clips = max(count - frames, 0), math.ceil(count / frames)
        starts = {
            "single_middle": [spare // 2],
            "multiple_overlapping": [round(spare * index / max(clips - 1, 1)) for index in range(clips)],
        }.get(data.clip_mode, [0])
        stride = max(count // frames, 1) if data.clip_mode == "spread" else 1
        end = origin + (count - 1) * gap
        return frames, [(origin + start * gap, stride * gap, end, bool(data.fps)) for start in starts]


def _distance(size: tuple[int, int], found: Probe) -> tuple[float, float]:
    """By aspect, and between sizes of one aspect by area."""
    aspect, area = size[0] / size[1] / (found.width / found.height), size[0] * size[1] / (found.width * found.height)
    return round(abs(math.log(aspect)), 6), abs(math.log(area))
