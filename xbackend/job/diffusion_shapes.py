"""Compute the sizes, lengths and frame rates of a diffusion job's training buckets and generated samples.

Images and clips are batched by shape, and a bucket is one such shape: frames, height and width. The buckets follow from
the job's `[data]` table (`data`), and from the model's constraints and defaults (`rules`): its native shape, the number
that must divide both sides, and the largest size that its diffusers pipeline accepts.
"""

import functools
import itertools
import math
from collections.abc import Iterable

from xbackend.job.diffusion_tables import DiffusionData, GenerationSettings, PixelSize, parse_pixel_size
from xbackend.spec.diffusion import DiffusionRules, Shape, TextEncoder

#: Default aspect ratios, as width over height. They include the common camera and screen formats, and are spaced so
#: that cropping to the nearest one loses under 15% of any picture up to 8:1.
_WIDE_RATIOS = (5 / 4, 4 / 3, 3 / 2, 16 / 9, 2, 12 / 5, 3, 4, 5, 6, 8)
_TALL_RATIOS = tuple(1 / ratio for ratio in _WIDE_RATIOS)
_USUAL_RATIOS = (1, *_WIDE_RATIOS, *_TALL_RATIOS)
#: Two sizes count as having the same aspect ratio if their `aspect_distance` is at most this.
_SAME_ASPECT_DISTANCE = 0.05


def size_choices(data: DiffusionData, rules: DiffusionRules) -> list[list[PixelSize]]:
    """Return the bucket sizes, as one list per resolution.

    Each file is used once per list, at the size that is nearest to its aspect ratio. The lists come from:

    - `data.sizes`, if set, as a single list.
    - Otherwise `data.resolutions` and `data.aspect_ratios`. For example, `resolutions = [512, 768]` gives one list with
      areas of about 512 x 512 and one of about 768 x 768. They default to the native area and the usual ratios.
    - If none of these is set, a single list at the model's native area. These sizes are then only upper bounds, and a
      small file gets a smaller bucket.
    """
    if data.sizes:
        return [_distinct(map(parse_pixel_size, data.sizes))]
    if not data.resolutions and not data.aspect_ratios:
        return [_default_sizes(rules)]

    areas = [rules.native.width * rules.native.height]
    if data.resolutions:
        areas = [side * side for side in dict.fromkeys(data.resolutions)]

    choices = []
    for area in areas:
        square = _nearest_size(area, 1.0, rules)
        if data.aspect_ratios:
            sizes = [_nearest_size(area, ratio, rules) for ratio in data.aspect_ratios]
        elif rules.size_is_fixed:
            sizes = [square]
        else:
            sizes = [square, *sizes_within(math.prod(square), rules)]
        choices.append(_distinct(sizes))
    return choices


def sizes_follow_files(data: DiffusionData, rules: DiffusionRules) -> bool:
    """Return whether small files get smaller buckets, which they do if neither the job nor the model fixes sizes."""
    return not (data.sizes or data.resolutions or data.aspect_ratios or rules.size_is_fixed)


def sizes_within(area: float, rules: DiffusionRules) -> list[PixelSize]:
    """Return one valid size of at most `area` pixels for each of the default aspect ratios.

    Both sides are multiples of `rules.side_multiple`, and lie within `rules.max_pipeline_size`. A ratio for which no
    size fits is left out. If none fits at all, the result is the smallest valid size.
    """
    step = rules.side_multiple
    largest_width, largest_height = rules.max_pipeline_size or (math.inf, math.inf)

    def fits(size: PixelSize) -> bool:
        return size.width * size.height <= area and size.width <= largest_width and size.height <= largest_height

    sizes = []
    for ratio in _USUAL_RATIOS:
        exact_width = min(math.sqrt(area * ratio), largest_width, largest_height * ratio)
        widths = _multiples_around(exact_width, step)
        heights = _multiples_around(exact_width / ratio, step)

        candidates = itertools.starmap(PixelSize, itertools.product(widths, heights))
        fitting = list(filter(fits, candidates))
        if fitting:
            distance_from_ratio = functools.partial(aspect_distance, (ratio, 1))
            sizes.append(min(fitting, key=distance_from_ratio))

    single_token = PixelSize(step, step)
    return _distinct(sizes) or [single_token]


def aspect_distance(size: tuple[float, float], other: tuple[float, float]) -> float:
    """Return the absolute log ratio between the aspect ratios of two (width, height) sizes.

    For close ratios, this is about the fraction of the picture that is lost by cropping one to the other.
    """
    width, height = size
    other_width, other_height = other
    ratio_of_aspects = (width / height) / (other_width / other_height)

    # Rounding makes equal aspects tie exactly.
    return round(abs(math.log(ratio_of_aspects)), 6)


def explicit_shapes(data: DiffusionData) -> list[Shape]:
    """Return the entries of `data.sizes` that include a frame count, such as `256x256x17`."""
    shapes = []
    for size in data.sizes or ():
        width, height, *length = map(int, size.split("x"))
        if length:
            shapes.append(Shape(frames=length[0], height=height, width=width))
    return shapes


def frame_choices(data: DiffusionData, rules: DiffusionRules) -> list[int]:
    """Return the frame counts of the buckets in ascending order, from `data.sizes`, `data.frames` or the model."""
    stated_lengths = [shape.frames for shape in explicit_shapes(data)]
    lengths = stated_lengths or data.frames or [rules.native.frames]
    return sorted(set(lengths))


def shape_choices(data: DiffusionData, rules: DiffusionRules) -> list[Shape]:
    """Return the job's buckets. The smaller buckets that small files may get are not included.

    Either all entries of `data.sizes` have a frame count or none has: the denoising task refuses a job that mixes them.
    """
    stated = explicit_shapes(data)
    if stated:
        return stated

    lengths = frame_choices(data, rules)
    shapes = []
    for width, height in itertools.chain.from_iterable(size_choices(data, rules)):
        shapes += [Shape(frames, height, width) for frames in lengths]
    return shapes


def frame_rate(data: DiffusionData, rules: DiffusionRules) -> float | None:
    """Return the rate that videos are resampled to, or None if each file's frames are taken as they come."""
    if data.fps == "source":
        return None
    return float(data.fps or rules.fps)


def encoder_tokens(data: DiffusionData, encoder: TextEncoder, caption_tokens: int) -> int:
    """Return the caption length, in tokens, for one text encoder.

    `encoder.length_key` may name a key of `[data]`, such as `llama_tokens`, that overrides `caption_tokens`.
    """
    if encoder.length_key is None:
        return caption_tokens

    own_length: int | None = getattr(data, encoder.length_key)
    return own_length or caption_tokens


def sample_rate(settings: GenerationSettings, data: DiffusionData, rules: DiffusionRules) -> float:
    """Return the rate at which a generated video plays."""
    return settings.fps or frame_rate(data, rules) or rules.fps


def sample_shape(settings: GenerationSettings, data: DiffusionData, rules: DiffusionRules) -> Shape:
    """Return the shape of a generated sample. A size or length that `settings` lacks comes from the job's buckets."""
    longest = frame_choices(data, rules)[-1]
    if settings.size:
        width, height = parse_pixel_size(settings.size)
    else:
        width, height = _default_sample_size(data, rules, frames=longest)
    return Shape(frames=settings.frames or longest, height=height, width=width)


def _default_sample_size(data: DiffusionData, rules: DiffusionRules, frames: int) -> PixelSize:
    """Return the size of a generated sample for a job that does not set `sample.size`.

    This is the first entry of `data.sizes` with `frames` frames, if there is one. Otherwise, a job with resolutions or
    aspect ratios gets the squarest size of its first resolution, and any other job gets its first bucket size.
    """
    for shape in explicit_shapes(data):
        if shape.frames == frames:
            return PixelSize(shape.width, shape.height)

    def distance_from_square(size: PixelSize) -> float:
        return abs(math.log(size.width / size.height))

    sizes = size_choices(data, rules)[0]
    if data.resolutions or data.aspect_ratios:
        return min(sizes, key=distance_from_square)
    return sizes[0]


def _default_sizes(rules: DiffusionRules) -> list[PixelSize]:
    """Return the bucket sizes of a job that sets none. The native size comes first, and no other has more pixels."""
    native = rules.native
    native_sizes = [PixelSize(native.width, native.height)]
    if rules.size_is_fixed:
        return native_sizes
    if not rules.max_pipeline_size:
        native_sizes.append(PixelSize(width=native.height, height=native.width))

    # Skip ratios close to a native one. With a native 832x480, a 16:9 bucket would only split similar files in two.
    sizes = list(native_sizes)
    for size in sizes_within(native.width * native.height, rules):
        distance = min(aspect_distance(size, native_size) for native_size in native_sizes)
        if distance > _SAME_ASPECT_DISTANCE:
            sizes.append(size)
    return _distinct(sizes)


def _nearest_size(area: int, ratio: float, rules: DiffusionRules) -> PixelSize:
    """Return the size of about `area` pixels and the aspect `ratio`, with each side rounded to what the model takes."""
    step = rules.side_multiple
    width = math.sqrt(area * ratio)
    height = area / width
    return PixelSize(width=max(round(width / step), 1) * step, height=max(round(height / step), 1) * step)


def _multiples_around(side: float, step: int) -> list[int]:
    """Return the multiples of `step` above and below `side`. The one above comes first, so that it wins a tie."""
    above = math.ceil(side / step) * step
    below = max(math.floor(side / step), 1) * step
    return [above, below]


def _distinct(sizes: Iterable[PixelSize]) -> list[PixelSize]:
    return list(dict.fromkeys(sizes))
