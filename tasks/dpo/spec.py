"""The spec of the DPO task, which the entry point `dpo` refers to. It does not import torch."""

from xbackend.job.schema import Job

from ..chat.spec import ChatSpec


class DpoSpec(ChatSpec):
    """Each sample is a prompt with a chosen and a rejected answer."""

    name = "dpo"
    data_reader = "xbackend.tasks.dpo.reader:PreferenceReader"
    runtime = "xbackend.tasks.dpo.task:DpoTask"
    allows_dropout = False

    def objective_settings(self, job: Job) -> dict[str, object]:
        return {"dpo.beta": job.dpo.beta, "dpo.sft_weight": job.dpo.sft_weight}


SPEC = DpoSpec()
