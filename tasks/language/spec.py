"""The job checks that all tasks for causal language models share. This module does not import torch."""

import math
from collections.abc import Iterator

from xbackend.job.diffusion_tables import Diffusion, DiffusionData, Prepare, SampleSettings
from xbackend.job.divisors import divisors, format_nearest, format_nearest_multiples
from xbackend.job.idle_keys import changed_keys, warn_no_effect
from xbackend.job.rehearsal import GENERATED_DATA
from xbackend.job.schema import Job
from xbackend.job.task_spec import TaskSpec
from xbackend.job.training_tables import Dpo
from xbackend.spec.family import FamilySpec, ModelSizes

#: The sequence length of `--rehearse`. Any TP x CP up to 4 divides it, so those layouts train on the same samples.
_TOY_SEQ_LEN = 48

#: By table, the keys that only a diffusion job reads.
_DIFFUSION_KEYS = {
    "data": list(DiffusionData.model_fields),
    "prepare": list(Prepare.model_fields),
    "diffusion": list(Diffusion.model_fields),
    "sample": list(SampleSettings.model_fields),
    "eval": ["noise_levels", "captions"],
    "memory": ["text_encoder_4bit"],
}
#: The keys that take effect only if a task's reader applies them.
OPTIONAL_KEYS = (
    "data.split",
    "data.named_splits",
    "data.file_rules",
    "data.shuffle",
    "data.chat_template",
    "data.columns",
    "data.packing",
    "data.text_key",
    "data.encoding",
    "data.text_part_characters",
    "data.reset_attention_mask",
    "data.reset_position_ids",
    "data.eod_mask_loss",
    "data.eod_token",
    "eval.path",
    "eval.max_samples",
    *(f"dpo.{key}" for key in Dpo.model_fields),
)


class LanguageSpec(TaskSpec):
    """The base of a task whose samples are `data.seq_len` tokens with a label for each."""

    runtime = "xbackend.tasks.language.task:LanguageTask"
    model_kind = "language"
    sample_options: tuple[str, ...] = ("max_tokens", "temperature", "top_p")
    #: Those of the `OPTIONAL_KEYS` that the task applies, refuses or warns about by itself.
    handled_keys: tuple[str, ...] = ()

    def can_train(self, family: FamilySpec) -> bool:
        return family.default_task == "pretraining"

    def problems(self, job: Job, sizes: ModelSizes) -> Iterator[str]:
        """Yield an error message for each diffusion-only setting, and for data that the model cannot take."""
        if any(entry.repeats for entry in job.data.path or ()):
            yield "data.path has repeats, which are for images and videos. Give the paths weights."

        if job.export and job.export.format:
            yield "export.format is for diffusion models. Leave it out."

        for key in ("packing", "reset_attention_mask"):
            if sizes.pads_documents and getattr(job.data, key):
                yield (
                    f"this model keeps documents apart only in rows of their own, so with data.{key} one long document "
                    "among many short ones would take many times the memory. Leave it out."
                )

        if sizes.positions_are_learned and job.data.seq_len > sizes.positions:
            yield (
                f"data.seq_len = {job.data.seq_len} is more than the model's {sizes.positions} learned positions. "
                f"Use data.seq_len = {sizes.positions} or less."
            )

    def layout_problems(self, job: Job) -> Iterator[str]:
        """Yield an error message unless `cp` (times `tp` with sequence parallelism) divides `data.seq_len`."""
        seq_len = job.data.seq_len
        cp = job.parallel.cp
        if job.parallel.sequence_parallel:
            parts_per_cp_rank = job.parallel.tp
            keys = "parallel.cp x tp (sequence parallel)"
        else:
            parts_per_cp_rank = 1
            keys = "parallel.cp"

        parts = cp * parts_per_cp_rank
        if seq_len % parts == 0:
            return

        fix = f"data.seq_len = {format_nearest_multiples(seq_len, parts)}"
        valid_degrees = [degree for degree in divisors(seq_len) if seq_len % (degree * parts_per_cp_rank) == 0]
        if valid_degrees:
            fix += f", or parallel.cp = {format_nearest(cp, valid_degrees)}"
        yield f"{keys} = {parts} does not divide data.seq_len = {seq_len}. Use {fix}."

    def warnings(self, job: Job, sizes: ModelSizes) -> Iterator[str]:
        """Warn about keys that have no effect, and about a sequence longer than the model's config allows."""
        unused_keys = []
        for table, keys in _DIFFUSION_KEYS.items():
            unused_keys += changed_keys(job, table, keys)
        yield from warn_no_effect(unused_keys, "a language model trains on text")

        yield from warn_no_effect(self._find_unhandled_keys(job), f"the task {self.name} has no such setting")

        if 0 < sizes.positions < job.data.seq_len:
            yield f"data.seq_len = {job.data.seq_len} goes past the {sizes.positions} positions in the model's config"

    def _find_unhandled_keys(self, job: Job) -> list[str]:
        """Return the `OPTIONAL_KEYS` that the job sets and the task passes over. A rehearsal sets some by itself."""
        if any(entry.path == GENERATED_DATA for entry in job.data.path or ()):
            return []
        unhandled_keys = []
        for dotted_key in OPTIONAL_KEYS:
            if dotted_key not in self.handled_keys:
                table, key = dotted_key.split(".")
                unhandled_keys += changed_keys(job, table, [key])
        return unhandled_keys

    def with_toy_data(self, job: Job, toy_sizes: ModelSizes) -> Job:
        """Return the job for `--rehearse`: the byte tokenizer, and a short sequence that TP x CP divides."""
        seq_len = math.lcm(_TOY_SEQ_LEN, job.parallel.tp * job.parallel.cp)
        return job.with_values(data={"seq_len": seq_len, "tokenizer": "bytes"})

    def max_sample_tokens(self, job: Job, sizes: ModelSizes) -> int:
        return job.data.seq_len

    def fixed_tokens(self, job: Job) -> int | None:
        return job.data.seq_len
