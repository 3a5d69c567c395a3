"""The schema of the job file's `[model]`, `[data]` and `[eval]` tables, as one pydantic model per table.

The message of a validator's ValueError is printed after the name of its table or key, so it begins with a verb.
"""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from xbackend.files.documents import DocumentTable
from xbackend.files.text import is_encoding
from xbackend.job.diffusion_tables import DiffusionData
from xbackend.spec.table import (
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Table,
    setting,
)


class Model(Table):
    """The `[model]` table."""

    family: NonEmptyStr | None = setting(
        None,
        "The family is [`llama`, `gpt2`](language-models.md), [`cogvideox`, `wan`, `pyramid_flow`, `flux`, "
        "`hidream`](diffusion.md), or a plug-in's.",
        if_absent="from the config",
    )
    source: NonEmptyStr | None = setting(
        None,
        "The model is a folder that `save_pretrained` wrote, a hub name or a preset. A diffusion model may also be a "
        "safetensors file. A source [means what `from_pretrained` makes of it](sources.md).",
    )
    init: Literal["pretrained", "random"] | None = setting(
        None,
        'The weights start as the source\'s with `"pretrained"`, or are drawn anew with `"random"`.',
        if_absent='`"pretrained"` if the source has weights',
    )
    config: DocumentTable = setting(
        {},
        "This table overrides the source's config, in upstream's names. With no source, it describes the whole model.",
    )
    components: dict[str, NonEmptyStr] = setting(
        {},
        "This table gives [other places](diffusion.md#weights) for a diffusion model's `vae`, `text_encoder` and so "
        "on.",
        if_absent="the source's",
    )
    added_tokens: list[NonEmptyStr] = setting(
        [],
        'Each of these texts, such as `"<think>"`, becomes [one token](language-models.md#adding-tokens) with a row '
        "in the embedding and the head.",
    )
    freeze: list[NonEmptyStr] = setting(
        [],
        "The modules and parameters whose names end like these [do not train](language-models.md#freezing-parameters), "
        'such as `["embedding", "layers.[0-7]"]`.',
    )

    @field_validator("added_tokens", "freeze", mode="before")
    @classmethod
    def _wrap_single_text(cls, value: object) -> object:
        """Take a single text as a list of one."""
        if isinstance(value, str):
            return [value]
        return value

    @field_validator("added_tokens")
    @classmethod
    def _validate_added_tokens(cls, texts: list[str]) -> list[str]:
        for text, count in Counter(texts).items():
            if count > 1:
                raise ValueError(f"has {text!r} {count} times. List each token once")
        return texts


class WeightedPath(Table):
    """One entry of `data.path`, with its share of a blend or its number of repeats per epoch."""

    path: NonEmptyStr
    weight: PositiveFloat | None = None
    repeats: PositiveInt | None = None


class Data(DiffusionData):
    """The `[data]` table. The keys for images and videos are inherited."""

    path: Annotated[list[WeightedPath], Field(min_length=1)] | None = setting(
        None,
        "The data is a [file, a folder or a glob](corpora.md), a `.bin`/`.idx` prefix, a list of those, or a blend "
        'like `[{ path = "a", weight = 3 }, ...]`. For diffusion it is [a folder, a list or a '
        "manifest](media-data.md#naming-the-files).",
    )
    seq_len: PositiveInt = setting(
        512, "Each sample has this many tokens. A longer conversation [is cut](chat-data.md#long-rows)."
    )
    split: Annotated[list[NonNegativeFloat], Field(min_length=1, max_length=3)] = setting(
        [1.0],
        "The data is divided in these shares for training, validation and test, such as `[949, 50, 1]`. A part with "
        "no share comes from [the data set's own split](corpora.md#a-data-sets-splits), if it has one.",
    )
    named_splits: bool = setting(
        True,
        "Names such as `test.jsonl` or `val/` [hold files out](corpora.md#a-data-sets-splits). With false, names say "
        "nothing.",
    )
    file_rules: Annotated[int, Field(ge=1, le=2)] = setting(
        2,
        "With 1, a folder's files are chosen by their endings alone and none is held out, as in [a run of format "
        "1](resuming.md#what-a-run-keeps).",
    )
    shuffle: bool = setting(True, "Each epoch takes the samples in a new order.")
    tokenizer: NonEmptyStr | None = setting(
        None,
        'The tokenizer is a folder, a hub name or `"bytes"`.',
        if_absent="the one in `lora.adapter`'s folder, the model's, or else `\"bytes\"`",
    )
    chat_template: NonEmptyStr | None = setting(
        None,
        "Conversations are written with this [chat template](chat-templates.md#giving-a-model-a-template): a `.jinja` "
        'file, the folder or hub name of another tokenizer, or `"chatml"`.',
        if_absent="the tokenizer's own",
    )
    columns: dict[str, NonEmptyStr] = setting(
        {},
        "This table names [the columns of chat and preference rows](chat-data.md#other-column-names) that do not have "
        'the usual names, as in `{ prompt = "question", completion = "answer" }`.',
    )
    packing: bool = setting(
        False,
        "With true, a sample is [as many whole conversations as fit](chat-data.md#packing) `seq_len`. Otherwise it is "
        "one conversation.",
    )
    text_key: NonEmptyStr = setting("text", "This key or column of a record holds its text or its caption.")
    encoding: NonEmptyStr = setting(
        "utf-8",
        'Text, captions and lists that have no byte-order mark are read in this encoding, such as `"gbk"`, `"big5"` '
        'or `"shift_jis"`.',
    )
    text_part_characters: PositiveInt | None = setting(
        None,
        "A text file is tokenized in separate parts, each of this many characters and the rest of the line. Without "
        "this key, a file gets the tokens of its whole text.",
    )
    reset_attention_mask: bool = setting(
        False, "In pretraining, a token attends only within [its own document](language-models.md#document-boundaries)."
    )
    reset_position_ids: bool = setting(False, "In pretraining, positions count from 0 in each document of a sample.")
    eod_mask_loss: bool = setting(
        False, "In pretraining, the prediction that is made at a document's end token is left out of the loss."
    )
    eod_token: NonNegativeInt | None = setting(
        None,
        "The token with this id ends a document, for the three keys above.",
        if_absent="the tokenizer's end token, or the one that ends the documents of token files",
    )
    cache: NonEmptyStr | None = setting(
        None, "Tokenized text and encoded media go into this folder.", if_absent="`$XDG_CACHE_HOME/xbackend`"
    )

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, label: str) -> str:
        if not is_encoding(label):
            raise ValueError(f'is "{label}", which names no encoding. Use one such as "gbk", "big5" or "windows-1252"')
        return label

    @field_validator("path", mode="before")
    @classmethod
    def _normalize_path(cls, value: object) -> object:
        """Normalize `path` to a list of tables. For example, `"a"` and `["a"]` both become `[{"path": "a"}]`."""
        entries = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str | dict) for entry in entries):
            raise ValueError('must be a path, a list of paths, or a blend like [{ path = "a", weight = 3 }, ...]')
        return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("path")
    @classmethod
    def _validate_path_weights(cls, entries: list[WeightedPath]) -> list[WeightedPath]:
        weighted = [entry for entry in entries if entry.weight is not None]
        if 0 < len(weighted) < len(entries):
            raise ValueError("gives only some paths a weight. Give one to all of them, or to none")
        return entries

    @field_validator("split")
    @classmethod
    def _validate_split(cls, shares: list[float]) -> list[float]:
        if shares[0] == 0:
            raise ValueError("leaves nothing for training. The shares are [training, validation, test]")
        return shares

    @model_validator(mode="after")
    def _reject_sizes_with_resolutions(self) -> Self:
        if self.sizes and self.resolutions:
            raise ValueError("gives both sizes and resolutions. Keep one")
        return self


class Eval(Table):
    """The `[eval]` table."""

    path: NonEmptyStr | None = setting(
        None,
        "The validation data is here, in place of a share of `data.split` or the data set's own split. These files "
        "are never trained on.",
    )
    captions: NonEmptyStr | None = setting(
        None, "This file lists the validation captions, where `path` is a list of files."
    )
    every_steps: PositiveInt | None = setting(
        None,
        "The validation loss is taken after every so many updates. It is also taken at the end, with the test loss.",
    )
    every_epochs: PositiveFloat | None = setting(
        None, "The validation loss is taken after every so many epochs. A fraction is allowed."
    )
    at_start: bool = setting(False, "With true, the validation loss is also taken before the first update.")
    max_samples: PositiveInt = setting(
        256, "An evaluation takes at most this many samples. They are the same every time, and for every seed."
    )
    noise_levels: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1)] = setting(
        [0.1, 0.3, 0.5, 0.7, 0.9],
        "A [diffusion model](diffusion.md#evaluation) is evaluated at these noise levels, where 0 is clean and 1 is "
        "pure noise.",
    )
