"""Which captions are longer than the model takes."""

from collections.abc import Collection

from xbackend.errors import InputError
from xbackend.job.components import locate
from xbackend.job.model import ResolvedModel
from xbackend.spec.diffusion import RANDOM, DiffusionSpec, TextEncoder

#: A tokenizer adds at most so many of its own: a start, an end, and a mark before the first word.
_ADDED_TOKENS = 3


def main_encoder(model: ResolvedModel) -> TextEncoder:
    assert isinstance(model.family, DiffusionSpec)
    return max(model.family.text_encoders.values(), key=lambda encoder: encoder.is_large)


def cut_captions(captions: Collection[str], model: ResolvedModel, tokens: int) -> set[str]:
    """By the tokenizer of the main text encoder. Raises InputError if that is needed and not at hand."""
    # No token is shorter than a byte, so for short captions no tokenizer need be loaded.
    long = [caption for caption in captions if len(caption.encode(errors="replace")) + _ADDED_TOKENS > tokens]
    if not long:
        return set()
    spec = model.family
    assert isinstance(spec, DiffusionSpec)
    name = main_encoder(model).tokenizer
    if model.components.get(name) == RANDOM:
        return {caption for caption in long if len(caption.encode(errors="replace")) > tokens}
    path = locate(spec, name, model.components, weights=False)

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # The parsers' and transformers' errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{path} is no tokenizer: {cause}") from None
    return {caption for caption in long if len(tokenizer.encode(caption, verbose=False)) > tokens}
