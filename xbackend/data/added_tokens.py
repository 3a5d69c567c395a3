"""Find the ids that a job's `model.added_tokens` get, and make room for them in the model's config."""

from dataclasses import replace

from xbackend.data.tokenizer import PretrainedTokenizer, find_job_tokenizer, require_tokenizer_fits
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.job.vocabulary import AddedTokens, with_vocabulary_size


def with_added_tokens(file: JobFile, model: ResolvedModel) -> ResolvedModel:
    """Return the model with the job's added tokens. Its vocabulary grows only if it has too few spare rows."""
    old_rows = model.sizes.vocabulary
    if not old_rows:
        raise InputError(f"model.added_tokens is set, but the family {model.family.name} has no vocabulary.")
    if not file.job.data.tokenizer and not model.tokenizer_location:
        raise InputError("model.added_tokens is set, but the model has no tokenizer. Name one in data.tokenizer.")

    location = find_job_tokenizer(file, model)
    tokenizer = PretrainedTokenizer(location)
    require_tokenizer_fits(tokenizer, location, model)
    old_size = tokenizer.vocabulary
    old_tokens = tokenizer.stock.get_vocab()

    texts = tuple(file.job.model.added_tokens)
    tokenizer.add_tokens(texts)
    for text in texts:
        # A tokenizer whose ids have gaps can give a new token the id of an old one.
        if text not in old_tokens and tokenizer.stock.convert_tokens_to_ids(text) < old_size:
            raise InputError(
                f"model.added_tokens: the tokenizer {location} has gaps among its ids, and would not put {text!r} "
                "after its last token. Add the token to the tokenizer's files yourself."
            )

    return replace(
        model,
        config=with_vocabulary_size(model.family, model.config, max(old_rows, tokenizer.vocabulary)),
        added_tokens=AddedTokens(texts=texts, new_ids=range(old_size, tokenizer.vocabulary), old_rows=old_rows),
    )
