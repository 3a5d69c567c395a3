"""The encoder and the decoder of the causal video VAE, with their modules named as the published weights name them.

Tensors are (batch, channels, frames, height, width). A clip may come in chunks of frames, so every layer also takes a
cache of what it needs from the earlier chunks.
"""

from collections.abc import Callable, Sequence

import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle, silu

#: For each convolution, the last frames that it saw in the clip's previous chunk. It is empty for the first chunk.
FrameCache = dict[nn.Module, Tensor]

_NORM_EPS = 1e-6
_PIXEL_CHANNELS = 3
# Strides over (frames, height, width).
_NO_STRIDE = (1, 1, 1)
_SPATIAL_STRIDE = (1, 2, 2)
_TEMPORAL_STRIDE = (2, 1, 1)


def _apply_per_frame(layer: Callable[[Tensor], Tensor], video: Tensor) -> Tensor:
    """Apply a layer for images to each frame by itself."""
    images = video.transpose(1, 2).flatten(0, 1)
    output = torch.unflatten(layer(images), 0, (len(video), -1))
    return output.transpose(1, 2)


class CausalConv(nn.Module):
    """A 3-D convolution in which no frame sees a later one."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: tuple[int, int, int] = _NO_STRIDE
    ) -> None:
        super().__init__()
        padding = (0, kernel_size // 2, kernel_size // 2)
        self.conv = nn.Conv3d(in_channels, out_channels, kernel_size, stride=stride, padding=padding)

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        """Convolve one chunk of frames, and store its last frames in `cache` for the next chunk.

        The chunk is preceded by the cached frames of the previous chunk, or by zeros at the start of a clip.
        """
        kernel_frames = self.conv.kernel_size[0]
        if kernel_frames > 1:
            if self in cache:
                hidden = torch.cat([cache[self], hidden], dim=2)
            else:
                hidden = pad(hidden, (0, 0, 0, 0, kernel_frames - 1, 0))
            overlap = kernel_frames - self.conv.stride[0]
            cache[self] = hidden[:, :, -overlap:].clone()
        output: Tensor = self.conv(hidden)
        return output


class _Downsampler(nn.Module):
    """Halves the dimensions in which it has a stride."""

    def __init__(self, channels: int, stride: tuple[int, int, int]) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels, stride=stride)

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        output: Tensor = self.conv(hidden, cache)
        return output


class _SpatialUpsampler(nn.Module):
    """Doubles the height and the width."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels * 4)

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        return _apply_per_frame(lambda images: pixel_shuffle(images, 2), self.conv(hidden, cache))


class _TemporalUpsampler(nn.Module):
    """Doubles the frames, except for the clip's first frame, so that n + 1 frames become 2n + 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels * 2)

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        is_first_chunk = self.conv not in cache
        # (batch, channels, 2, frames, height, width)
        pairs = torch.unflatten(self.conv(hidden, cache), 1, (-1, 2))
        doubled = pairs.transpose(2, 3).flatten(2, 3)
        if is_first_chunk:
            return doubled[:, :, 1:]
        return doubled


class _ResidualLayer(nn.Module):
    """Two convolutions, each after a norm and an activation, with a shortcut around them."""

    def __init__(self, in_channels: int, out_channels: int, groups: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(groups, in_channels, _NORM_EPS)
        self.conv1 = CausalConv(in_channels, out_channels)
        self.norm2 = nn.GroupNorm(groups, out_channels, _NORM_EPS)
        self.conv2 = CausalConv(out_channels, out_channels)
        self.conv_shortcut = None
        if in_channels != out_channels:
            self.conv_shortcut = CausalConv(in_channels, out_channels, kernel_size=1)

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        update = self.conv1(silu(_apply_per_frame(self.norm1, hidden)), cache)
        update = self.conv2(silu(_apply_per_frame(self.norm2, update)), cache)
        if self.conv_shortcut is not None:
            hidden = self.conv_shortcut(hidden, cache)
        output: Tensor = update + hidden
        return output


class _Block(nn.Module):
    """Residual layers, followed by the block's resamplers in their given order."""

    def __init__(
        self, in_channels: int, out_channels: int, *, layers: int, groups: int, resamplers: dict[str, nn.Module]
    ) -> None:
        super().__init__()
        self.resnets = nn.ModuleList()
        for _ in range(layers):
            self.resnets.append(_ResidualLayer(in_channels, out_channels, groups))
            in_channels = out_channels
        for name, resampler in resamplers.items():
            # The published weights have each resampler in a list of one.
            self.add_module(name, nn.ModuleList([resampler]))

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        for layer_list in self.children():
            for layer in layer_list.children():
                hidden = layer(hidden, cache)
        return hidden


class _MiddleBlock(nn.Module):
    """Attention within each frame, between two residual layers."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        attention = Attention(
            channels,
            heads=1,
            dim_head=channels,
            eps=_NORM_EPS,
            norm_num_groups=groups,
            residual_connection=True,
            bias=True,
        )
        self.attentions = nn.ModuleList([attention])
        self.resnets = nn.ModuleList([_ResidualLayer(channels, channels, groups) for _ in range(2)])

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        hidden = self.resnets[0](hidden, cache)
        hidden = _apply_per_frame(self.attentions[0], hidden)
        output: Tensor = self.resnets[1](hidden, cache)
        return output


def _downsamplers(channels: int) -> dict[str, nn.Module]:
    return {
        "downsamplers": _Downsampler(channels, _SPATIAL_STRIDE),
        "temporal_downsamplers": _Downsampler(channels, _TEMPORAL_STRIDE),
    }


def _upsamplers(channels: int) -> dict[str, nn.Module]:
    return {"upsamplers": _SpatialUpsampler(channels), "temporal_upsamplers": _TemporalUpsampler(channels)}


def _make_blocks(
    widths: Sequence[int], layers: Sequence[int], groups: int, make_resamplers: Callable[[int], dict[str, nn.Module]]
) -> nn.ModuleList:
    """Return a block for each width, with that many `layers`. Every block but the last one resamples."""
    blocks = nn.ModuleList()
    in_channels = widths[0]
    for index, (width, layer_count) in enumerate(zip(widths, layers, strict=True)):
        is_last = index == len(widths) - 1
        resamplers = {} if is_last else make_resamplers(width)
        blocks.append(_Block(in_channels, width, layers=layer_count, groups=groups, resamplers=resamplers))
        in_channels = width
    return blocks


class VideoEncoder(nn.Module):
    """Turns pixels into `out_channels` features at the latents' size."""

    def __init__(self, out_channels: int, *, widths: Sequence[int], layers: Sequence[int], groups: int) -> None:
        super().__init__()
        blocks = _make_blocks(widths, layers, groups, _downsamplers)
        self.conv_in = CausalConv(_PIXEL_CHANNELS, widths[0])
        self.mid_block = _MiddleBlock(widths[-1], groups)
        self.down_blocks = blocks
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], _NORM_EPS)
        self.conv_out = CausalConv(widths[-1], out_channels)

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        for layer in (self.conv_in, *self.down_blocks, self.mid_block):
            hidden = layer(hidden, cache)
        output: Tensor = self.conv_out(silu(_apply_per_frame(self.conv_norm_out, hidden)), cache)
        return output


class VideoDecoder(nn.Module):
    """Turns latents of `in_channels` into pixels."""

    def __init__(self, in_channels: int, *, widths: Sequence[int], layers: Sequence[int], groups: int) -> None:
        super().__init__()
        blocks = _make_blocks(widths, layers, groups, _upsamplers)
        self.conv_in = CausalConv(in_channels, widths[0])
        self.mid_block = _MiddleBlock(widths[0], groups)
        self.up_blocks = blocks
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], _NORM_EPS)
        self.conv_out = CausalConv(widths[-1], _PIXEL_CHANNELS)

    def forward(self, hidden: Tensor, cache: FrameCache) -> Tensor:
        for layer in (self.conv_in, self.mid_block, *self.up_blocks):
            hidden = layer(hidden, cache)
        output: Tensor = self.conv_out(silu(_apply_per_frame(self.conv_norm_out, hidden)), cache)
        return output
