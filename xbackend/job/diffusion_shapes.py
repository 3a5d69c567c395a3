"""The sizes, lengths and frame rates of a diffusion job's buckets and samples, from its keys and its model's rules."""

import functools
import itertools
import math

from xbackend.job.diffusion_tables import DiffusionData, GenerationSettings, width_and_height
from xbackend.spec.diffusion import DiffusionRules, Shape, TextEncoder

#: Width over height. Cameras' and screens' own are among them, and up to 8:1 a crop to the nearest loses under 15%.
_WIDE_RATIOS = (5 / 4, 4 / 3, 3 / 2, 16 / 9, 2, 12 / 5, 3, 4, 5, 6, 8)
_USUAL_RATIOS = (1, *_WIDE_RATIOS, *(1 / ratio for ratio in _WIDE_RATIOS))
_SAME_ASPECT = 0.05


def size_choices(data: DiffusionData, rules: DiffusionRules) -> list[list[tuple[int, int]]]:
    """Groups of (width, height). A file is used once per group, at the size whose aspect is nearest its own.

    Where `sizes_follow_files`, these are the largest sizes, and a small file gets a smaller one.
    """
    if data.sizes:
        return [list(dict.fromkeys(map(width_and_height, data.sizes)))]
    native, step = rules.native, rules.side_multiple
    if not data.resolutions and not data.aspect_ratios:
        return [_default_sizes(rules)]

    def size(area: int, ratio: float) -> tuple[int, int]:
        width = math.sqrt(area * ratio)
        return max(round(width / step), 1) * step, max(round(area / width / step), 1) * step

    areas = [side * side for side in dict.fromkeys(data.resolutions or ())] or [native.width * native.height]
    if data.aspect_ratios or rules.size_is_fixed:
        return [list(dict.fromkeys(size(area, ratio) for ratio in data.aspect_ratios or [1.0])) for area in areas]
    squares = [size(area, 1.0) for area in areas]
    return [list(dict.fromkeys([square, *sizes_within(math.prod(square), rules)])) for square in squares]


def sizes_follow_files(data: DiffusionData, rules: DiffusionRules) -> bool:
    """Whether the job states no size, and the model takes any."""
    return not (data.sizes or data.resolutions or data.aspect_ratios or rules.size_is_fixed)


def _default_sizes(rules: DiffusionRules) -> list[tuple[int, int]]:
    """The model's own size comes first, and none has more pixels."""
    native = rules.native
    own = [(native.width, native.height)]
    if rules.size_is_fixed:
        return own
    if not rules.stock_bounds:
        own.append((native.height, native.width))
    others = sizes_within(native.width * native.height, rules)
    # Wan's 832x480 stands for 16:9, and a second bucket right beside it would only split such files.
    distinct = [size for size in others if all(aspect_distance(size, kept) > _SAME_ASPECT for kept in own)]
    return list(dict.fromkeys([*own, *distinct]))


def sizes_within(area: float, rules: DiffusionRules) -> list[tuple[int, int]]:
    """For each usual aspect ratio, a size of at most `area` pixels that the model and its stock pipeline take."""
    step = rules.side_multiple
    widest, highest = rules.stock_bounds or (math.inf, math.inf)
    sizes = []
    for ratio in _USUAL_RATIOS:
        width = min(math.sqrt(area * ratio), widest, highest * ratio)
        near = itertools.product(_multiples_around(width, step), _multiples_around(width / ratio, step))
        fitting = [size for size in near if math.prod(size) <= area and size[0] <= widest and size[1] <= highest]
        if fitting:
            sizes.append(min(fitting, key=functools.partial(aspect_distance, (ratio, 1))))
    return list(dict.fromkeys(sizes)) or [(step, step)]


def _multiples_around(side: float, step: int) -> tuple[int, int]:
    """The one above comes first, so that it wins a tie."""
    return math.ceil(side / step) * step, max(math.floor(side / step), 1) * step


def aspect_distance(size: tuple[float, float], other: tuple[float, float]) -> float:
    """Between two (width, height). It is about the share of a picture that a crop from one to the other loses."""
    return round(abs(math.log(size[0] / size[1] / (other[0] / other[1]))), 6)


def stated_shapes(data: DiffusionData) -> list[Shape]:
    """The entries of `data.sizes` that give a length too."""
    entries = [list(map(int, size.split("x"))) for size in data.sizes or ()]
    return [Shape(width=entry[0], height=entry[1], frames=entry[2]) for entry in entries if len(entry) == 3]


def frame_choices(data: DiffusionData, rules: DiffusionRules) -> list[int]:
    stated = [shape.frames for shape in stated_shapes(data)]
    return sorted(set(stated or data.frames or [rules.native.frames]))


def shape_choices(data: DiffusionData, rules: DiffusionRules) -> list[Shape]:
    """The job's buckets, without the smaller ones that `sizes_follow_files` adds."""
    sizes = itertools.chain(*size_choices(data, rules))
    lengths = frame_choices(data, rules)
    return stated_shapes(data) or [Shape(frames, height, width) for width, height in sizes for frames in lengths]


def frame_rate(data: DiffusionData, rules: DiffusionRules) -> float | None:
    """The rate that videos are resampled to. None takes each file's frames as they come."""
    if data.fps == "source":
        return None
    return float(data.fps or rules.fps)


def encoder_tokens(data: DiffusionData, encoder: TextEncoder, caption_tokens: int) -> int:
    """The length of captions for one text encoder, where the job's is `caption_tokens`."""
    if data.llama_tokens and encoder.stock_class.startswith("Llama"):
        return data.llama_tokens
    return caption_tokens


def sample_rate(look: GenerationSettings, data: DiffusionData, rules: DiffusionRules) -> float:
    """The rate at which a generated video plays."""
    return look.fps or frame_rate(data, rules) or rules.fps


def sample_shape(look: GenerationSettings, data: DiffusionData, rules: DiffusionRules) -> Shape:
    """By default the longest bucket, at the squarest size of the first resolution, or the first size."""
    frames = frame_choices(data, rules)[-1]
    sizes = size_choices(data, rules)[0]
    longest = [shape for shape in stated_shapes(data) if shape.frames == frames]
    if look.size:
        width, height = width_and_height(look.size)
    elif longest:
        width, height = width_and_height(longest[0].size)
    elif data.resolutions or data.aspect_ratios:
        width, height = min(sizes, key=lambda size: abs(math.log(size[0] / size[1])))
    else:
        width, height = sizes[0]
    return Shape(look.frames or frames, height, width)
