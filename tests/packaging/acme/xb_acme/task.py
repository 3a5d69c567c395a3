"""The task in the workers. It inherits a language model's exports and `xb sample`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from xbackend.tasks.language.task import LanguageTask

from xbackend.data.samples import Sample, Values
from xbackend.family import Batch, Family, FamilyWrapper, Kernels, Streams, Unit
from xbackend.job.schema import Job


class AnswersOnly(FamilyWrapper):
    """A language family that weights each token's loss: by 1 in an answer, and by 0 elsewhere."""

    metric_names = ("perplexity",)

    def __init__(self, inner: Family) -> None:
        super().__init__(inner)
        # Context parallelism must split the weights as it splits the labels.
        self.plan = replace(inner.plan, sequence=inner.plan.sequence | {"weights"})

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        weights = np.stack([sample.values["weights"] for sample in samples])
        weights[[sample.is_padding for sample in samples]] = 0
        return {**self.inner.make_batch(samples), "weights": torch.from_numpy(weights)}

    def loss_weight(self, batch: Batch) -> float:
        return float(batch["weights"].sum())

    def units(self, model: nn.Module, kernels: Kernels) -> list[Unit]:
        # With this kernel, the language family's "loss" is one value per token: (batch, sequence).
        per_token_kernels = replace(kernels, cross_entropy=kernels.token_cross_entropy)
        *body, output = self.inner.units(model, per_token_kernels)

        def run_output(streams: Streams, batch: Batch) -> Streams:
            losses = output.forward(streams, batch)["loss"]
            summed_perplexity = (losses.detach().exp() * batch["weights"]).sum()
            return {"loss": (losses * batch["weights"]).sum(), "metrics": summed_perplexity.reshape(1)}

        return [*body, Unit(output.modules, run_output)]

    def plain_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the same sum from the stock model's logits. `xb verify` compares the units with this."""
        logits = model(batch["tokens"]).logits.double()
        losses = nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
        return (losses * batch["weights"]).sum()


class AnswersTask(LanguageTask):
    def load_family(self, precision: str) -> Family:
        return AnswersOnly(super().load_family(precision))

    def largest_values(self, job: Job, family: Family) -> Values:
        return {**super().largest_values(job, family), "weights": np.ones(job.data.seq_len, np.float32)}
