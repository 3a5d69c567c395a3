"""Assigns each file to a bucket, which is a shape (frames, height, width), and cuts it into clips of that shape.

No pixels are read here: the file's size and length come from its `Probe`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xbackend.data.media.probe import Probe
from xbackend.data.media.rows import FrameSpan, MediaRow
from xbackend.job.diffusion_shapes import (
    aspect_distance,
    explicit_shapes,
    frame_choices,
    frame_rate,
    size_choices,
    sizes_follow_files,
    sizes_within,
)
from xbackend.job.diffusion_tables import PixelSize
from xbackend.job.schema import Data
from xbackend.spec.diffusion import DiffusionRules, Shape

#: If the job sets no size, a small file gets a smaller bucket rather than being upscaled by more than this factor.
_MAX_UPSCALE_FACTOR = 1.2


class UnusableFileError(Exception):
    """A file cannot be turned into a training example. The message says why."""


@dataclass(frozen=True, slots=True)
class Clip:
    """Evenly spaced frames of a file, at the size of a bucket. An image is a clip of one frame."""

    file: str
    probe: Probe
    shape: Shape
    #: Whether positions in the file are times in seconds, as when the job resamples videos. If not, they are frame
    #: numbers. This applies to `start`, `step` and `end`.
    in_seconds: bool = False
    #: The position of the first frame.
    start: float = 0
    #: The distance between the positions of consecutive frames.
    step: float = 1
    #: The position of the last available frame. A clip that is longer than its video repeats this frame.
    end: float = 0
    #: Whether the picture is distorted to the bucket's size. Otherwise it is cropped.
    stretch: bool = False

    @property
    def frame_positions(self) -> list[float]:
        """The position in the file of each of the clip's frames."""
        return [min(self.start + index * self.step, self.end) for index in range(self.shape.frames)]

    @property
    def content_key(self) -> tuple[object, ...]:
        """Everything that determines the clip's pixels. Cache keys and fingerprints hash its repr."""
        return self.probe.digest, *self.shape, self.start, self.step, self.end, self.in_seconds, self.stretch


@dataclass(frozen=True, slots=True)
class Example:
    """A clip with one caption."""

    clip: Clip
    caption: str
    #: The frame that the clip starts from, for an image-to-video model.
    conditioning_frame: Clip | None = None


@dataclass(frozen=True, slots=True)
class _Timeline:
    """The frames that a video offers at the job's frame rate."""

    frame_count: int
    #: The position of the first frame, and the distance between frames, in seconds or else in stored frames.
    start: float
    step: float
    in_seconds: bool = False

    def get_position(self, frame_number: int) -> float:
        return self.start + frame_number * self.step


class Buckets:
    """The buckets that a job and its model allow."""

    def __init__(self, data: Data, rules: DiffusionRules) -> None:
        self._data = data
        self._rules = rules
        #: The rate that videos are resampled to. None keeps each video's stored frames.
        self._frame_rate = frame_rate(data, rules)

        #: The buckets in `data.sizes`, if its entries include a length, as in `256x256x17`. If this is empty, every
        #: size is combined with every length.
        self._explicit_shapes = explicit_shapes(data)
        self._lengths = frame_choices(data, rules)
        self._video_lengths = [length for length in self._lengths if length > 1]

        #: A list of sizes for each resolution. A file is used once for each.
        self._sizes_per_resolution = size_choices(data, rules)
        self._sizes_for_small_files = _list_halved_resolutions(rules) if sizes_follow_files(data, rules) else []

    def make_examples(self, row: MediaRow, probe: Probe, image_probe: Probe | None) -> list[Example]:
        """Return an example for each clip and caption of `row`.

        Args:
            row: The file with its captions.
            probe: The size and length of that file.
            image_probe: The same for the row's conditioning image, or None if it has none or the model takes none.

        Raises:
            UnusableFileError: With all the reasons why the row cannot be used.
        """
        problems = []
        clips = []
        try:
            clips = self._cut_clips(row, probe)
        except UnusableFileError as error:
            problems.append(str(error))

        captions = row.captions
        if not captions and self._data.default_caption is not None:
            captions = (self._data.default_caption,)
        if not captions:
            problems.append("it has no caption")
        if image_probe and image_probe.skip_reason:
            problems.append(f"its image {row.conditioning_image} cannot be used: {image_probe.skip_reason}")
        if problems:
            raise UnusableFileError("; ".join(problems))

        examples = []
        for clip in clips:
            first_frame = self._choose_conditioning_frame(clip, row.conditioning_image, image_probe)
            for caption in captions:
                examples.append(Example(clip, self._data.caption_prefix + caption, first_frame))
        return examples

    def _choose_conditioning_frame(self, clip: Clip, image: str | None, image_probe: Probe | None) -> Clip | None:
        """Return the frame that an image-to-video model starts from: the row's image, or else the clip's own."""
        if not self._rules.needs_image:
            return None

        shape = clip.shape._replace(frames=1)
        if image and image_probe:
            return Clip(image, image_probe, shape, stretch=clip.stretch)
        return replace(clip, shape=shape)

    def _cut_clips(self, row: MediaRow, probe: Probe) -> list[Clip]:
        """Return the clips of an image or a video. Raises UnusableFileError if the job has no bucket for it."""
        if probe.skip_reason:
            raise UnusableFileError(probe.skip_reason)

        job_key = "data.sizes" if self._explicit_shapes else "data.frames"
        if not probe.is_video:
            if 1 not in self._lengths:
                raise UnusableFileError(f"it is an image, but {job_key} has no bucket of 1 frame")
            shapes = self._choose_shapes(probe, lengths=[1])
            return [Clip(row.file, probe, shape, stretch=self._data.fit == "stretch") for shape in shapes]

        if self._video_lengths:
            return self._cut_video(row, probe)
        if self._rules.frame_step:
            raise UnusableFileError(f"it is a video, but {job_key} has no bucket above 1 frame")
        raise UnusableFileError("it is a video, but the model takes images only")

    def _cut_video(self, row: MediaRow, probe: Probe) -> list[Clip]:
        """Return the clips of a video, for each of its buckets.

        Clips take consecutive frames at the job's frame rate. A "spread" clip instead takes every n-th frame, to cover
        the whole video. With `data.short_clips = "spread"`, a video that is too short at the job's rate is spread over
        its stored frames.
        """
        timeline = self._build_timeline(probe, row.frame_span, self._frame_rate)
        is_spread = self._data.clip_mode == "spread"
        if self._data.short_clips == "spread" and timeline.frame_count < self._video_lengths[0]:
            timeline = self._build_timeline(probe, row.frame_span, rate=None)
            is_spread = True

        clips = []
        for shape in self._choose_shapes(probe, self._list_allowed_lengths(timeline.frame_count)):
            stride = max(timeline.frame_count // shape.frames, 1) if is_spread else 1
            for first_frame in self._list_clip_starts(timeline.frame_count, shape.frames):
                clip = Clip(
                    file=row.file,
                    probe=probe,
                    shape=shape,
                    start=timeline.get_position(first_frame),
                    step=stride * timeline.step,
                    end=timeline.get_position(timeline.frame_count - 1),
                    in_seconds=timeline.in_seconds,
                    stretch=self._data.fit == "stretch",
                )
                clips.append(clip)
        return clips

    def _build_timeline(self, probe: Probe, span: FrameSpan, rate: float | None) -> _Timeline:
        """Return the frames available in `span` of a video at `rate` frames per second. None keeps the stored frames.

        `data.fps_mode = "stride"` approximates the rate by taking every n-th stored frame. Otherwise frames are
        selected by time, which reaches the rate exactly.
        """
        first = span.start + self._data.skip_frames
        if first >= probe.frame_count:
            raise UnusableFileError(f"its clip starts at frame {first}, but it has {probe.frame_count} frames")
        stop = probe.frame_count if span.end is None else min(span.end, probe.frame_count)
        stored_count = max(stop - first, 0)

        if not rate:
            return _Timeline(stored_count, start=float(first), step=1.0)

        stored_gap = probe.duration_seconds / probe.frame_count
        if self._data.fps_mode == "stride":
            # The ratio is rounded twice, so that a container's rounded timestamps do not decide a tie such as 60 / 24.
            rate_ratio = round(1 / stored_gap / rate, 2)
            stride = max(round(rate_ratio), 1)
            return _Timeline(math.ceil(stored_count / stride), start=float(first), step=float(stride))

        # Containers round their timestamps, so a position exactly on a frame boundary could select the frame before.
        # Starting a quarter of a frame later avoids that.
        step = 1 / rate
        start = first * stored_gap + min(stored_gap, step) / 4
        return _Timeline(round(stored_count * stored_gap * rate), start=start, step=step, in_seconds=True)

    def _list_allowed_lengths(self, frame_count: int) -> list[int]:
        """Return the clip lengths that a video of `frame_count` frames can fill.

        If it is shorter than every bucket, `data.short_clips` decides: "pad" and "spread" use the shortest bucket,
        "shorten" uses the longest length that the VAE accepts, and "skip" raises UnusableFileError.
        """
        shortest = self._video_lengths[0]
        if frame_count >= shortest:
            return [length for length in self._video_lengths if length <= frame_count]

        if frame_count and self._data.short_clips in ("pad", "spread"):
            return [shortest]

        # The VAE accepts lengths of the form 1 + n * frame_step.
        step = self._rules.frame_step or 1
        if frame_count > step and self._data.short_clips == "shorten":
            return [frame_count - (frame_count - 1) % step]

        length = f"{frame_count} frames"
        if self._frame_rate:
            length += f" at {self._frame_rate:g} fps"
        raise UnusableFileError(f"it is too short: it has {length}, and the shortest bucket takes {shortest}")

    def _list_clip_starts(self, frame_count: int, clip_length: int) -> list[int]:
        """Return the first frame of each clip that `data.clip_mode` takes from a video of `frame_count` frames."""
        spare_frames = max(frame_count - clip_length, 0)
        if self._data.clip_mode == "single_middle":
            return [spare_frames // 2]

        if self._data.clip_mode == "multiple_overlapping":
            clip_count = math.ceil(frame_count / clip_length)
            intervals = max(clip_count - 1, 1)
            return [round(spare_frames * index / intervals) for index in range(clip_count)]
        return [0]

    def _choose_shapes(self, probe: Probe, lengths: Sequence[int]) -> list[Shape]:
        """Return the buckets of a file that may take any of `lengths`: one for each resolution."""
        if self._explicit_shapes:
            return [self._choose_explicit_shape(probe, lengths)]

        shapes = []
        for sizes in self._sizes_per_resolution:
            width, height = self._choose_size(probe, sizes)
            shapes.append(Shape(frames=max(lengths), height=height, width=width))
        return shapes

    def _choose_explicit_shape(self, probe: Probe, lengths: Sequence[int]) -> Shape:
        """Return the explicit bucket of one of `lengths` that is closest in aspect ratio. The longest wins a tie."""
        candidates = [shape for shape in self._explicit_shapes if shape.frames in lengths]
        if not candidates:
            # With `short_clips = "shorten"`, no bucket has this length. Borrow a size from the shortest buckets.
            shortest = [shape for shape in self._explicit_shapes if shape.frames == self._video_lengths[0]]
            candidates = [shape._replace(frames=lengths[0]) for shape in shortest]

        def distance_from_file(shape: Shape) -> tuple[float, int]:
            return aspect_distance((shape.width, shape.height), (probe.width, probe.height)), -shape.frames

        return min(candidates, key=distance_from_file)

    def _choose_size(self, probe: Probe, full_sizes: list[PixelSize]) -> PixelSize:
        """Return the size in `full_sizes` that is closest to the file in aspect ratio, and then in area.

        If that would upscale the file by more than `_MAX_UPSCALE_FACTOR`, and the job sets no sizes, ever smaller
        resolutions are tried. The smallest is used if none fits.
        """

        def distance_from_file(size: PixelSize) -> tuple[float, float]:
            area_ratio = size.width * size.height / (probe.width * probe.height)
            return aspect_distance(size, (probe.width, probe.height)), abs(math.log(area_ratio))

        for sizes in (full_sizes, *self._sizes_for_small_files):
            nearest = min(sizes, key=distance_from_file)
            if compute_upscale_factor(nearest, probe) <= _MAX_UPSCALE_FACTOR:
                break
        return nearest


def compute_upscale_factor(size: PixelSize, probe: Probe) -> float:
    """Return the factor by which a file's sides are scaled to cover `size`."""
    return max(size.width / probe.width, size.height / probe.height)


def _list_halved_resolutions(rules: DiffusionRules) -> list[list[PixelSize]]:
    """Return the sizes of half the model's native area, then those of a quarter, and so on down to a single token."""
    resolutions = []
    area = rules.native.width * rules.native.height / 2
    while area >= rules.side_multiple**2:
        resolutions.append(sizes_within(area, rules))
        area /= 2
    return resolutions
