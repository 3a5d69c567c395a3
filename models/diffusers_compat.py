"""What the families rely on inside diffusers 0.43, beyond its public interface."""

from torch import Tensor

from xbackend.family import StockModel


def cogvideox_fixed_positions(model: StockModel, *, frames: int, height: int, width: int) -> Tensor:
    """Return CogVideoX's sinusoidal position table, as (1, text tokens + video tokens, width).

    `frames` counts the frames of the video, and the sides are those of its latents. The only public way to the table
    is the patch embedding's `forward`, which needs whole frames. A context-parallel rank does not have them.
    """
    table: Tensor = model.patch_embed._get_positional_embeddings(height, width, frames)
    return table


def run_every_hidream_expert(block: StockModel) -> None:
    """Make a HiDream block call all of its experts, and compute no balancing loss, in training and evaluation alike.

    In evaluation mode, the stock mixture skips idle experts. Ranks that gather weights must agree on which modules run.
    diffusers has no option for either choice, and reads both from the modules' `training` flags.
    """
    mixture = block.block.ff_i
    mixture.training = True
    mixture.gate.training = False
