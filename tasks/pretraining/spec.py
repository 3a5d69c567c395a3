"""The spec of the pretraining task, which the entry point `pretraining` refers to. It does not import torch."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import JsonValue

from xbackend.job.idle_keys import changed_keys, warn_no_effect
from xbackend.job.schema import Job
from xbackend.job.training_tables import Dpo
from xbackend.spec.family import ModelSizes

from ..language.spec import OPTIONAL_KEYS, LanguageSpec

#: The earlier release that wrote checkpoint format 1 tokenized long texts in parts of this many characters. Its runs
#: must resume with the same tokens.
_FORMAT_1_PART_CHARACTERS = 1 << 23


def find_boundary_keys(job: Job) -> list[str]:
    """Return the dotted names of the keys that are on, among those that act at the end of a document."""
    return changed_keys(job, "data", ["reset_attention_mask", "reset_position_ids", "eod_mask_loss"])


class PretrainingSpec(LanguageSpec):
    """Documents are joined into one stream of tokens, and each token is the label of the one before it."""

    name = "pretraining"
    data_reader = "xbackend.tasks.pretraining.reader:CorpusReader"
    runtime = "xbackend.tasks.pretraining.task:PretrainingTask"
    handled_keys = OPTIONAL_KEYS

    def problems(self, job: Job, sizes: ModelSizes) -> Iterator[str]:
        yield from super().problems(job, sizes)
        if job.data.eod_token is not None and job.data.eod_token >= sizes.vocabulary:
            yield (
                f"data.eod_token = {job.data.eod_token}, but the model's vocabulary has only {sizes.vocabulary} "
                "tokens. Use the id of the token that ends a document."
            )

    def warnings(self, job: Job, sizes: ModelSizes) -> Iterator[str]:
        yield from super().warnings(job, sizes)
        chat_keys = changed_keys(job, "data", ["packing", "columns", "chat_template"])
        chat_keys += changed_keys(job, "dpo", Dpo.model_fields)
        yield from warn_no_effect(chat_keys, 'train.objective is "pretraining", which learns every token of a text')
        if not find_boundary_keys(job):
            reason = "data.reset_attention_mask, data.reset_position_ids and data.eod_mask_loss are all off"
            yield from warn_no_effect(changed_keys(job, "data", ["eod_token"]), reason)

    def with_toy_data(self, job: Job, toy_sizes: ModelSizes) -> Job:
        """Return the job for `--rehearse`, whose generated text has an end token of its own."""
        return super().with_toy_data(job, toy_sizes).with_values(data={"eod_token": None})

    def objective_settings(self, job: Job) -> dict[str, object]:
        return dict.fromkeys(find_boundary_keys(job), True)

    def defaults_of_format_1(self, stored_job: Mapping[str, Any], sizes: ModelSizes) -> dict[str, JsonValue]:
        return {"data.text_part_characters": _FORMAT_1_PART_CHARACTERS}


SPEC = PretrainingSpec()
