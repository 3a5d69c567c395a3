"""From captions and prompts to one text encoder's embeddings, at the job's length and with its cleaning."""

from typing import Any

from torch import Tensor

from xbackend.diffusion.compat import clean_caption
from xbackend.diffusion.family import DiffusionFamily
from xbackend.job.diffusion_shapes import encoder_tokens
from xbackend.job.diffusion_tables import DiffusionData


def embed_captions(
    texts: list[str], *, data: DiffusionData, family: DiffusionFamily, name: str, encoder: Any, tokenizer: Any
) -> Tensor:
    if data.clean_captions:
        texts = [clean_caption(text) for text in texts]
    tokens = encoder_tokens(data, family.spec.text_encoders[name], data.caption_tokens or family.rules.caption_tokens)
    return family.embed(name, encoder, tokenizer, texts, tokens)
