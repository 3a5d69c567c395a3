"""Pyramid flow's causal video VAE, which diffusers does not have, and the ways in which it bounds its memory.

Tensors are (batch, channels, frames, height, width).
"""

import functools
from collections.abc import Callable, Sequence

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor, nn

from .spec import VAE_COMPRESSION
from .vae_layers import CausalConv, FrameCache, VideoDecoder, VideoEncoder

_HEIGHT = 3
_WIDTH = 4


class CausalVideoVAE(ModelMixin, ConfigMixin):
    """A VAE that turns 8n + 1 frames into n + 1 latent frames, each an eighth as high and as wide.

    It works through a clip in chunks of frames and, with `use_slicing`, through a batch one clip at a time. Neither
    changes the result. With `use_tiling` it also works in overlapping tiles, which changes the result a little.
    """

    use_tiling = False
    use_slicing = False
    tile_pixels = 256
    #: How many latent frames make a chunk. The first chunk also has the clip's first frame.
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
        # The encoder gives a mean and a log-variance for each latent channel.
        posterior_channels = 2 * encoder_out_channels
        self.encoder = VideoEncoder(
            posterior_channels,
            widths=encoder_block_out_channels,
            layers=encoder_layers_per_block,
            groups=encoder_norm_num_groups,
        )
        self.decoder = VideoDecoder(
            decoder_in_channels,
            widths=decoder_block_out_channels[::-1],
            layers=decoder_layers_per_block,
            groups=decoder_norm_num_groups,
        )
        self.quant_conv = CausalConv(posterior_channels, posterior_channels, kernel_size=1)
        self.post_quant_conv = CausalConv(decoder_in_channels, decoder_in_channels, kernel_size=1)

    def encode(self, pixels: Tensor) -> AutoencoderKLOutput:
        """Return the posterior distribution of the clips' latents."""
        layers = [self.encoder, self.quant_conv]
        posterior = self._run(layers, pixels, input_scale=VAE_COMPRESSION, output_scale=1)
        return AutoencoderKLOutput(DiagonalGaussianDistribution(posterior))

    def decode(self, latents: Tensor) -> DecoderOutput:
        """Return the clips' pixels."""
        layers = [self.post_quant_conv, self.decoder]
        return DecoderOutput(self._run(layers, latents, input_scale=1, output_scale=VAE_COMPRESSION))

    def _run(self, layers: Sequence[nn.Module], videos: Tensor, *, input_scale: int, output_scale: int) -> Tensor:
        """Run the layers in chunks, and in slices and tiles if those are on.

        The scales are how many values of the input, and of the output, one latent spans in each dimension.
        """
        run = functools.partial(_run_in_chunks, layers, chunk_frames=self.chunk_latents * input_scale)
        tile_latents = self.tile_pixels // VAE_COMPRESSION
        input_side = tile_latents * input_scale
        output_side = tile_latents * output_scale
        is_tiled = self.use_tiling and max(videos.shape[_HEIGHT:]) > input_side

        slices = videos.split(1) if self.use_slicing else [videos]
        outputs = []
        for video in slices:
            if is_tiled:
                outputs.append(_run_in_tiles(run, video, input_side=input_side, output_side=output_side))
            else:
                outputs.append(run(video))
        return torch.cat(outputs)


def _run_in_chunks(layers: Sequence[nn.Module], video: Tensor, chunk_frames: int) -> Tensor:
    """Run the layers on `chunk_frames` frames at a time. The first chunk also takes the clip's first frame."""
    chunk_starts = list(range(1 + chunk_frames, video.shape[2], chunk_frames))
    cache: FrameCache = {}
    outputs = []
    for chunk in video.tensor_split(chunk_starts, dim=2):
        for layer in layers:
            chunk = layer(chunk, cache)
        outputs.append(chunk)
    return torch.cat(outputs, dim=2)


def _run_in_tiles(run: Callable[[Tensor], Tensor], video: Tensor, *, input_side: int, output_side: int) -> Tensor:
    """Run on square tiles that overlap by a quarter. Each fades in from the tile above, then from that to its left."""
    input_stride = input_side * 3 // 4
    output_stride = output_side * 3 // 4
    overlap = output_side // 4

    rows: list[list[Tensor]] = []
    for top in range(0, video.shape[_HEIGHT], input_stride):
        row: list[Tensor] = []
        for column, left in enumerate(range(0, video.shape[_WIDTH], input_stride)):
            tile = run(video[..., top : top + input_side, left : left + input_side])
            if rows:
                tile = _fade_in(tile, rows[-1][column], overlap=overlap, dim=_HEIGHT)
            if row:
                tile = _fade_in(tile, row[-1], overlap=overlap, dim=_WIDTH)
            row.append(tile)
        rows.append(row)

    strips = []
    for row in rows:
        cropped = [tile[..., :output_stride, :output_stride] for tile in row]
        strips.append(torch.cat(cropped, dim=_WIDTH))
    return torch.cat(strips, dim=_HEIGHT)


def _fade_in(tile: Tensor, neighbour: Tensor, *, overlap: int, dim: int) -> Tensor:
    """Blend the first `overlap` lines of a tile, along the height or the width, with its neighbour's last lines."""
    overlap = min(overlap, tile.shape[dim], neighbour.shape[dim])
    tile_weights = (torch.arange(overlap, device=tile.device) / overlap).to(tile.dtype)
    if dim == _HEIGHT:
        tile_weights = tile_weights[:, None]

    edge, rest = tile.tensor_split([overlap], dim)
    neighbour_edge = neighbour.narrow(dim, -overlap, overlap)
    blended = torch.lerp(neighbour_edge, edge, tile_weights)
    return torch.cat([blended, rest], dim)
