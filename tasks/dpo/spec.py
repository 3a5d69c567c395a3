"""The spec of the DPO task, which the entry point `dpo` refers to. It does not import torch."""

from collections.abc import Collection, Iterator

from xbackend.job.idle_keys import warn_no_effect
from xbackend.job.schema import Job
from xbackend.spec.family import ModelSizes

from ..chat.rows.columns import ColumnMap
from ..chat.spec import ChatSpec, has_preference_keys


class DpoSpec(ChatSpec):
    """Each sample is a prompt with a chosen and a rejected answer."""

    name = "dpo"
    data_reader = "xbackend.tasks.dpo.reader:PreferenceReader"
    runtime = "xbackend.tasks.dpo.task:DpoTask"
    allows_dropout = False
    usual_learning_rate = "1e-6"
    compares_with_starting_model = True

    def recognizes_columns(self, job: Job, columns: Collection[str]) -> bool:
        return ColumnMap(job.data.columns).is_pair(columns)

    def recognizes_keys(self, job: Job) -> bool:
        return has_preference_keys(job)

    def problems(self, job: Job, sizes: ModelSizes) -> Iterator[str]:
        yield from super().problems(job, sizes)
        if job.data.packing:
            yield (
                "data.packing is not for DPO, whose loss is a mean over a fixed number of pairs. Leave it out: "
                "the pairs of a micro-batch are joined without padding anyway."
            )

    def warnings(self, job: Job, sizes: ModelSizes) -> Iterator[str]:
        yield from super().warnings(job, sizes)
        if job.lora and job.lora.dropout:
            yield from warn_no_effect(
                ["lora.dropout"], "DPO turns dropout off, since its noise would count as a reward"
            )

    def max_sample_tokens(self, job: Job, sizes: ModelSizes) -> int:
        """Return the tokens of a pair whose two sides both fill `data.seq_len`."""
        return 2 * job.data.seq_len

    def objective_settings(self, job: Job) -> dict[str, object]:
        return {"data.seq_len": job.data.seq_len, "dpo.beta": job.dpo.beta, "dpo.sft_weight": job.dpo.sft_weight}


SPEC = DpoSpec()
