"""Where TRL is installed, and the ways in which its trainers can divide rows into micro-batches."""

from dataclasses import dataclass
from pathlib import Path

#: The Makefile installs TRL here, apart from the environment.
TRL_PACKAGES = Path(__file__).parents[1] / ".venv-trl" / "packages"
#: The function that trains a job under TRL, in a worker.
TRL_WORKER = "benchmarks.bare.trl_trainers:run"


@dataclass(frozen=True, kw_only=True)
class Batching:
    """The settings of TRL that change its speed and memory. The defaults are TRL's."""

    micro_batch_size: int = 8
    #: Trainer's `train_sampling_strategy`.
    sampling: str = "random"
    #: SFT only: a micro-batch's conversations are joined into one row.
    padding_free: bool = False
    #: SFT only: conversations are packed into rows of the maximum length.
    packing: bool = False
    #: DPO only: the reference's log-probabilities are computed before training, and no second model is held.
    precompute_reference: bool = False

    @property
    def uses_lengths(self) -> bool:
        """Whether the sampler sorts the rows by length."""
        return self.sampling in ("group_by_length", "batch_rebalance")


#: The settings that may be TRL's fastest, by task and name. DPOTrainer has no padding-free mode and no packing.
CANDIDATES = {
    "chat": {
        "micro-batch 1": Batching(micro_batch_size=1),
        "grouped by length, micro-batch 2": Batching(micro_batch_size=2, sampling="group_by_length"),
        "grouped by length, micro-batch 4": Batching(micro_batch_size=4, sampling="group_by_length"),
        "rebalanced, micro-batch 2": Batching(micro_batch_size=2, sampling="batch_rebalance"),
        "rebalanced, micro-batch 4": Batching(micro_batch_size=4, sampling="batch_rebalance"),
        "padding-free, micro-batch 2": Batching(micro_batch_size=2, padding_free=True),
        "padding-free, micro-batch 8": Batching(padding_free=True),
        "packed, micro-batch 1": Batching(micro_batch_size=1, packing=True),
        "packed, micro-batch 4": Batching(micro_batch_size=4, packing=True),
    },
    "dpo": {
        "micro-batch 1": Batching(micro_batch_size=1),
        "precomputed, micro-batch 1": Batching(micro_batch_size=1, precompute_reference=True),
        "grouped by length, micro-batch 2": Batching(micro_batch_size=2, sampling="group_by_length"),
        "grouped by length, micro-batch 4": Batching(micro_batch_size=4, sampling="group_by_length"),
        "rebalanced, micro-batch 2": Batching(micro_batch_size=2, sampling="batch_rebalance"),
        "rebalanced, micro-batch 4": Batching(micro_batch_size=4, sampling="batch_rebalance"),
    },
}
