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
    """Return the embeddings of `texts`, stacked along the first dimension.

    Args:
        texts: The captions or prompts. They are cleaned first if `data.clean_captions` is set.
        data: The job's data settings, which may override the model's caption length.
        family: The model's implementation, which runs the encoder as its diffusers pipeline does.
        name: The encoder's component name, such as `text_encoder_2`.
        encoder: The loaded transformers model of that name.
        tokenizer: The tokenizer that goes with `encoder`.
    """
    if data.clean_captions:
        texts = [family.clean_caption(text) for text in texts]

    caption_tokens = data.caption_tokens or family.rules.caption_tokens
    tokens = encoder_tokens(data, family.spec.text_encoders[name], caption_tokens)
    return family.embed(name, encoder, tokenizer, texts, tokens)
