"""The spec of the chat task, which the entry point `chat` refers to. It does not import torch."""

import math
from collections.abc import Collection, Iterator

from xbackend.job.idle_keys import changed_keys, warn_no_effect
from xbackend.job.schema import Job
from xbackend.job.training_tables import Dpo
from xbackend.spec.family import FamilySpec, ModelSizes

from ..language.spec import OPTIONAL_KEYS, LanguageSpec
from .rows.columns import PAIR_PARTS, ColumnMap

#: The sequence length of `--rehearse`, which holds the longest generated row.
_TOY_SEQ_LEN = 96
_CHAT_KEYS = ("packing", "columns", "chat_template")
_TEXT_KEYS = ("text_key", "text_part_characters", "file_rules")
_BOUNDARY_KEYS = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss", "eod_token")


def has_preference_keys(job: Job) -> bool:
    """Return whether the job sets a key that only preference training reads."""
    maps_a_pair = any(part in job.data.columns for part in PAIR_PARTS)
    return maps_a_pair or bool(job.dpo.model_fields_set)


class ChatSpec(LanguageSpec):
    """Each sample is a conversation, and the labels are the assistant's turns."""

    name = "chat"
    data_reader = "xbackend.tasks.chat.reader:ChatReader"
    runtime = "xbackend.tasks.chat.task:ChatTask"
    handled_keys = OPTIONAL_KEYS
    sample_options = (*LanguageSpec.sample_options, "system")
    reads_rows = True
    #: A usual learning rate for training all the weights of a pretrained model with this task.
    usual_learning_rate = "1e-5"

    def can_train(self, family: FamilySpec) -> bool:
        return super().can_train(family) and family.separates_documents

    def recognizes_columns(self, job: Job, columns: Collection[str]) -> bool:
        """Accept conversations. A row that also has a chosen and a rejected answer is a preference pair."""
        column_map = ColumnMap(job.data.columns)
        return column_map.is_conversation(columns) and not column_map.is_pair(columns)

    def recognizes_keys(self, job: Job) -> bool:
        return bool(changed_keys(job, "data", _CHAT_KEYS)) and not has_preference_keys(job)

    def problems(self, job: Job, sizes: ModelSizes) -> Iterator[str]:
        yield from super().problems(job, sizes)
        yield from ColumnMap(job.data.columns).find_problems()

    def warnings(self, job: Job, sizes: ModelSizes) -> Iterator[str]:
        yield from super().warnings(job, sizes)
        text_keys = changed_keys(job, "data", _TEXT_KEYS)
        yield from warn_no_effect(text_keys, "the rows are conversations, whose columns data.columns names")
        yield from warn_no_effect(changed_keys(job, "data", _BOUNDARY_KEYS), "conversations are always kept apart")
        trains_all_weights = job.lora is None and job.model.source is not None and job.model.init != "random"
        if trains_all_weights and not job.is_set("optimizer.lr"):
            yield (
                f"optimizer.lr is not set, and its default of {job.optimizer.lr:g} is high for fine-tuning all the "
                f"weights. Set it to about {self.usual_learning_rate}, or add [lora]"
            )
        if not self.compares_with_starting_model:
            dpo_keys = changed_keys(job, "dpo", Dpo.model_fields)
            yield from warn_no_effect(dpo_keys, 'train.objective is "chat". DPO needs rows with chosen and rejected')

    def with_toy_data(self, job: Job, toy_sizes: ModelSizes) -> Job:
        """Return the job for `--rehearse`: the byte tokenizer with a built-in template, and this task by name."""
        job = super().with_toy_data(job, toy_sizes)
        seq_len = math.lcm(_TOY_SEQ_LEN, job.data.seq_len)
        return job.with_values(
            data={"seq_len": seq_len, "chat_template": "chatml", "columns": {}}, train={"objective": self.name}
        )

    def fixed_tokens(self, job: Job) -> int | None:
        return None

    def describe_sample(self, job: Job, sizes: ModelSizes, tokens: int) -> str:
        return f"up to {tokens:,} tokens"

    def objective_settings(self, job: Job) -> dict[str, object]:
        return {"data.packing": job.data.packing, "data.seq_len": job.data.seq_len}


SPEC = ChatSpec()
