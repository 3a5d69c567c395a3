"""Describe how a job's vocabulary differs from its source's: by `model.added_tokens`, or by a continued adapter's."""

from dataclasses import dataclass

from xbackend.errors import InputError
from xbackend.spec.family import Config, FamilySpec


@dataclass(frozen=True)
class AddedTokens:
    """The job's `model.added_tokens`, and where they are in the embedding and the head."""

    texts: tuple[str, ...]
    #: The ids of the tokens that the tokenizer did not have yet. Every lower id is an old token's.
    new_ids: range
    #: The rows that the embedding had before any were added. Rows beyond the tokenizer's last token are spare.
    old_rows: int


def with_vocabulary_size(family: FamilySpec, config: Config, size: int) -> Config:
    """Return a merged config whose embedding and head have `size` rows."""
    if family.sizes(config).vocabulary == size:
        return config
    resized = family.with_vocabulary(config, size)
    if family.sizes(resized).vocabulary != size:
        raise InputError(f"the family {family.name} cannot change the size of its vocabulary to {size}.")
    return resized
