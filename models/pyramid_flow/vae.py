"""The causal video VAE, under the published weights' names. Tensors are (batch, channels, frames, height, width)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.models.attention_processor import Attention
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor, nn
from torch.nn.functional import pad, silu

#: What each convolution has left of the clip's earlier chunks. It is empty at the first.
Past = dict[nn.Module, Tensor]
_COMPRESSION = 8


class _Conv(nn.Module):
    """Sees no later frame."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: tuple[int, int, int] = (1, 1, 1)) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, size, stride, padding=(0, size // 2, size // 2))

    def forward(self, x: Tensor, past: Past) -> Tensor:
        if (size := self.conv.kernel_size[0]) > 1:
            x = torch.cat([past[self], x], 2) if self in past else pad(x, (0, 0, 0, 0, size - 1, 0))
            past[self] = x[:, :, self.conv.stride[0] - size :].clone()
        result: Tensor = self.conv(x)
        return result


class _Downsampler(nn.Module):
    def __init__(self, channels: int, stride: tuple[int, int, int]) -> None:
        super().__init__()
        self.conv = _Conv(channels, channels, stride=stride)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        result: Tensor = self.conv(x, past)
        return result


class _Upsampler(nn.Module):
    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.conv, self.in_time = _Conv(channels, channels * (2 if in_time else 4)), in_time

    def forward(self, x: Tensor, past: Past) -> Tensor:
        is_first = self.conv not in past
        x = self.conv(x, past)
        if not self.in_time:
            return _by_frame(nn.PixelShuffle(2), x)
        # The clip's first frame stands alone, so it does not become two.
        return torch.unflatten(x, 1, (-1, 2)).transpose(2, 3).flatten(2, 3)[:, :, int(is_first) :]


def _by_frame(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.unflatten(layer(x.transpose(1, 2).flatten(0, 1)), 0, (len(x), -1)).transpose(1, 2)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs, 1e-6), _Conv(inputs, outputs)
        self.norm2, self.conv2 = nn.GroupNorm(groups, outputs, 1e-6), _Conv(outputs, outputs)
        self.conv_shortcut = _Conv(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x: Tensor, past: Past) -> Tensor:
        hidden = self.conv1(silu(_by_frame(self.norm1, x)), past)
        result: Tensor = self.conv2(silu(_by_frame(self.norm2, hidden)), past)
        return result + (self.conv_shortcut(x, past) if self.conv_shortcut else x)


class _Block(nn.Module):
    """Residual blocks, and then its resamplers."""

    def __init__(self, inputs: int, outputs: int, layers: int, groups: int, **resamplers: nn.Module) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(_Residual(outputs if i else inputs, outputs, groups) for i in range(layers))
        for name, resampler in resamplers.items():
            self.add_module(name, nn.ModuleList([resampler]))

    def forward(self, x: Tensor, past: Past) -> Tensor:
        for layers in self.children():
            for layer in layers.children():
                x = layer(x, past)
        return x


class _Middle(nn.Module):
    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        options: dict[str, Any] = {"eps": 1e-6, "norm_num_groups": groups, "residual_connection": True, "bias": True}
        self.attentions = nn.ModuleList([Attention(channels, heads=1, dim_head=channels, **options)])
        self.resnets = nn.ModuleList(_Residual(channels, channels, groups) for _ in range(2))

    def forward(self, x: Tensor, past: Past) -> Tensor:
        result: Tensor = self.resnets[1](_by_frame(self.attentions[0], self.resnets[0](x, past)), past)
        return result


class _Half(nn.Module):
    """The encoder or the decoder."""

    def __init__(self, ends: tuple[int, int], widths: Sequence[int], layers: Sequence[int], groups: int, up: bool):
        super().__init__()
        blocks, self.up = nn.ModuleList(), up
        for index, (width, count) in enumerate(zip(widths, layers, strict=True)):
            resamplers: dict[str, nn.Module] = {}
            if index < len(widths) - 1:
                for prefix, in_time, stride in (("", False, (1, 2, 2)), ("temporal_", True, (2, 1, 1))):
                    name = f"{prefix}{'up' if up else 'down'}samplers"
                    resamplers[name] = _Upsampler(width, in_time) if up else _Downsampler(width, stride)
            blocks.append(_Block(widths[max(index - 1, 0)], width, count, groups, **resamplers))
        self.conv_in, self.mid_block = _Conv(ends[0], widths[0]), _Middle(widths[0 if up else -1], groups)
        self.add_module("up_blocks" if up else "down_blocks", blocks)
        self.conv_norm_out, self.conv_out = nn.GroupNorm(groups, widths[-1], 1e-6), _Conv(widths[-1], ends[1])

    def forward(self, x: Tensor, past: Past) -> Tensor:
        blocks = list(self.get_submodule("up_blocks" if self.up else "down_blocks").children())
        for layer in (self.conv_in, *([self.mid_block, *blocks] if self.up else [*blocks, self.mid_block])):
            x = layer(x, past)
        result: Tensor = self.conv_out(silu(_by_frame(self.conv_norm_out, x)), past)
        return result


class CausalVideoVAE(ModelMixin, ConfigMixin):
    """8n + 1 frames become n + 1. Chunks and slices bound the memory and change nothing. Tiles change a little."""

    use_tiling = use_slicing = False
    tile_pixels = 256
    #: Latent frames per chunk, after the clip's first.
    chunk_latents = 2

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(
        self,
        encoder_block_out_channels: Sequence[int] = (128, 256, 512, 512),
        decoder_block_out_channels: Sequence[int] = (128, 256, 512, 512),
        encoder_layers_per_block: Sequence[int] = (2, 2, 2, 2),
        decoder_layers_per_block: Sequence[int] = (3, 3, 3, 3),
        encoder_norm_num_groups: int = 32,
        decoder_norm_num_groups: int = 32,
        encoder_out_channels: int = 16,
        decoder_in_channels: int = 16,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        moments, latents = 2 * encoder_out_channels, decoder_in_channels
        self.encoder = _Half(
            (3, moments), encoder_block_out_channels, encoder_layers_per_block, encoder_norm_num_groups, up=False
        )
        self.decoder = _Half(
            (latents, 3), decoder_block_out_channels[::-1], decoder_layers_per_block, decoder_norm_num_groups, up=True
        )
        self.quant_conv, self.post_quant_conv = _Conv(moments, moments, 1), _Conv(latents, latents, 1)

    def encode(self, pixels: Tensor) -> Any:
        moments = self._in_parts([self.encoder, self.quant_conv], pixels, _COMPRESSION, 1)
        return AutoencoderKLOutput(DiagonalGaussianDistribution(moments))

    def decode(self, latents: Tensor) -> Any:
        return DecoderOutput(self._in_parts([self.post_quant_conv, self.decoder], latents, 1, _COMPRESSION))

    def _in_parts(self, layers: Sequence[nn.Module], x: Tensor, given: int, made: int) -> Tensor:
        """`given` and `made` are how many of the input's and of the output's values one latent spans."""

        def in_chunks(clip: Tensor) -> Tensor:
            past: Past = {}
            step, results = self.chunk_latents * given, []
            for chunk in clip.tensor_split(list(range(1 + step, clip.shape[2], step)), 2):
                for layer in layers:
                    chunk = layer(chunk, past)
                results.append(chunk)
            return torch.cat(results, 2)

        tile = self.tile_pixels // _COMPRESSION
        is_tiled = self.use_tiling and max(x.shape[3:]) > tile * given
        clips = x.split(1) if self.use_slicing else [x]
        return torch.cat([_tiled(in_chunks, c, tile * given, tile * made) if is_tiled else in_chunks(c) for c in clips])


def _tiled(run: Callable[[Tensor], Tensor], x: Tensor, given: int, made: int) -> Tensor:
    """Tiles of side `given` overlap by a quarter. Each fades in from the one above, and then from the one before."""
    rows: list[list[Tensor]] = []
    for top in range(0, x.shape[3], given * 3 // 4):
        row: list[Tensor] = []
        for left in range(0, x.shape[4], given * 3 // 4):
            tile = run(x[..., top : top + given, left : left + given])
            tile = _faded_in(tile, rows[-1][len(row)], made // 4, -2) if rows else tile
            row.append(_faded_in(tile, row[-1], made // 4, -1) if row else tile)
        rows.append(row)
    kept = slice(made * 3 // 4)
    return torch.cat([torch.cat([tile[..., kept, kept] for tile in row], -1) for row in rows], -2)


def _faded_in(tile: Tensor, neighbour: Tensor, lines: int, dim: int) -> Tensor:
    lines = min(lines, tile.shape[dim], neighbour.shape[dim])
    shares = (torch.arange(lines, device=tile.device) / lines).to(tile.dtype).view(-1, *[1] * (-1 - dim))
    edge, rest = tile.tensor_split([lines], dim)
    return torch.cat([torch.lerp(neighbour.narrow(dim, -lines, lines), edge, shares), rest], dim)
