"""The DPO task in the workers. It exports and generates as the chat task does, and has a loss of its own."""

from pathlib import Path

import numpy as np

from xbackend.checkpoint.model_export import ModelExport
from xbackend.data.samples import Values
from xbackend.family import Family
from xbackend.job.schema import Job

from ..chat.task import ChatTask
from .objective import DpoFamily


class DpoTask(ChatTask):
    """Trains a chat model to prefer one answer over another."""

    def load_family(self, precision: str) -> Family:
        """Return the DPO objective around the model. Dropout is off, since its noise would count as a reward."""
        spec = self.model.family
        language_family = spec.load(spec.without_dropout(self.model.config), precision)
        return DpoFamily(language_family, self.model.dpo)

    def largest_values(self, job: Job, family: Family) -> Values:
        """Return a pair whose answers both fill `data.seq_len`, and share no prompt."""
        seq_len = job.data.seq_len
        zeros = np.zeros(2 * seq_len, np.int64)
        return {"tokens": zeros, "labels": zeros, "document_lengths": np.array([seq_len, seq_len])}

    def write_model(self, export: ModelExport, folder: Path) -> None:
        """Write the model with the config that the job gave it, including its dropout."""
        super().write_model(export, folder)
        dtype = export.model.family.dtype
        self.model.family.load(self.model.config, "fp32").write_config(folder, dtype)
