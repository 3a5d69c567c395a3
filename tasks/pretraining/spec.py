"""The spec of the pretraining task, which the entry point `pretraining` refers to. It does not import torch."""

from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from xbackend.spec.family import ModelSizes

from ..language.spec import LanguageSpec

#: The earlier release that wrote checkpoint format 1 tokenized long texts in parts of this many characters. Its runs
#: must resume with the same tokens.
_FORMAT_1_PART_CHARACTERS = 1 << 23


class PretrainingSpec(LanguageSpec):
    """Documents are joined into one stream of tokens, and each token is the label of the one before it."""

    name = "pretraining"
    data_reader = "xbackend.tasks.pretraining.reader:CorpusReader"
    runtime = "xbackend.tasks.pretraining.task:PretrainingTask"

    def defaults_of_format_1(self, stored_job: Mapping[str, Any], sizes: ModelSizes) -> dict[str, JsonValue]:
        return {"data.text_part_characters": _FORMAT_1_PART_CHARACTERS}


SPEC = PretrainingSpec()
