"""Embeds captions and prompts with one text encoder, at the job's length and with its cleaning."""

from torch import Tensor

from xbackend.diffusion.family import DiffusionFamily, StockTextEncoder, StockTokenizer
from xbackend.job.diffusion_shapes import encoder_tokens
from xbackend.job.diffusion_tables import DiffusionData


def embed_captions(
    texts: list[str],
    *,
    data: DiffusionData,
    family: DiffusionFamily,
    name: str,
    encoder: StockTextEncoder,
    tokenizer: StockTokenizer,
) -> Tensor:
    """Return one embedding for each of `texts`, from the family's text encoder `name`."""
    if data.clean_captions:
        texts = [family.clean_caption(text) for text in texts]

    caption_tokens = data.caption_tokens or family.rules.caption_tokens
    tokens = encoder_tokens(data, family.spec.text_encoders[name], caption_tokens)
    return family.embed(name, encoder, tokenizer, texts, tokens)
