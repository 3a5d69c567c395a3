"""The schema of a job file: the `Job`, and the tables that it is made of.

Each key carries its own description, from which `make docs` writes docs/job-file.md and `xb schema` its help.
"""

import re
from dataclasses import dataclass
from typing import Self

from pydantic import PrivateAttr, field_validator

from xbackend.files.documents import DocumentTable
from xbackend.job.diffusion_tables import Diffusion, Prepare, SampleSettings
from xbackend.job.input_tables import Data, Eval, Model, WeightedPath
from xbackend.job.layout_tables import Cluster, Memory, Parallel
from xbackend.job.output_tables import Checkpoint, Export, Output
from xbackend.job.training_tables import Dpo, Ema, Lora, Moe, Optimizer, Schedule, Train
from xbackend.job.variables import platform_variables
from xbackend.secrets import HIDDEN
from xbackend.spec.intents import Intents
from xbackend.spec.table import Table, setting

__all__ = [
    "ALTERNATIVES",
    "LAUNCHER_VARIABLES",
    "PLANNABLE_KEYS",
    "SCRIPT_VARIABLES",
    "Checkpoint",
    "Cluster",
    "Data",
    "Ema",
    "Eval",
    "Export",
    "InferredTask",
    "Job",
    "Lora",
    "Memory",
    "Model",
    "Moe",
    "Optimizer",
    "Output",
    "Parallel",
    "Schedule",
    "Train",
    "WeightedPath",
]

#: Pairs of keys that express the same setting in different units. Setting one with --set removes the other.
ALTERNATIVES = (
    ("train.steps", "train.epochs"),
    ("train.global_batch_size", "train.accumulation_steps"),
    ("schedule.warmup_steps", "schedule.warmup_ratio"),
    ("schedule.decay_steps", "schedule.decay_epochs"),
    ("data.sizes", "data.resolutions"),
)
#: The keys that `xb plan` searches, and that may be "auto".
PLANNABLE_KEYS = (
    "parallel.engine",
    "parallel.tp",
    "parallel.pp",
    "parallel.cp",
    "parallel.ep",
    "parallel.zero",
    "parallel.sequence_parallel",
    "train.micro_batch_size",
    "memory.recompute",
)
#: The variables that a launcher sets for each worker, and that `[env]` therefore must not have.
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
#: Variables with these prefixes are reserved for the launch scripts that `xb render` writes.
SCRIPT_VARIABLES = ("XB_JOB", "XB_STATUS")


@dataclass(frozen=True)
class InferredTask:
    """The task of a job that sets no `train.objective`, as its data or its run's checkpoint implies it."""

    #: None is the default task of the job's model.
    name: str | None = None
    #: Says which other task the data would suit, if there is one.
    warning: str | None = None


class Job(Table):
    """A whole job file. `resolve_layout` fills in the devices, the batch and the length that it leaves open."""

    model: Model = setting(Model(), "This table names the model, and says how its weights start.")
    data: Data = setting(Data(), "This table names the data, and says how it becomes samples.")
    prepare: Prepare = setting(
        Prepare(), "This table says how a diffusion job encodes its images, videos and captions before it trains."
    )
    diffusion: Diffusion = setting(
        Diffusion(),
        "This table sets a diffusion model's [objective](diffusion.md#objectives). A key that the model's objective "
        "lacks has no effect, and gets a warning.",
    )
    train: Train = setting(Train(), "This table sets the run's task, length, batch and precision.")
    dpo: Dpo = setting(Dpo(), "This table sets the loss of [preference training](preferences.md).")
    moe: Moe = setting(Moe(), "This table says how the load of a [mixture of experts](experts.md) is balanced.")
    optimizer: Optimizer = setting(Optimizer(), "This table chooses the optimizer and its settings.")
    schedule: Schedule = setting(Schedule(), "This table says how the learning rate changes during the run.")
    ema: Ema | None = setting(
        None,
        "With this table, even an empty one, the run keeps [an average of its "
        "weights](optimizers-and-memory.md#the-weights-average).",
    )
    eval: Eval = setting(Eval(), "This table says when the validation loss is taken, and on what.")
    sample: SampleSettings = setting(
        SampleSettings(),
        "A diffusion run [generates samples](diffusion.md#samples) for this table's prompts at its intervals, and at "
        "the end.",
    )
    parallel: Parallel = setting(
        Parallel(),
        "This table sets the [parallel layout](parallelism.md). The data-parallel degree is the devices divided by "
        "`tp` x `pp` x `cp`.",
    )
    memory: Memory = setting(Memory(), "This table trades time or precision for device memory.")
    cluster: Cluster = setting(Cluster(), "This table describes the machines that the job runs on.")
    lora: Lora | None = setting(
        None, "With this table, even an empty one, the job trains [a LoRA adapter](lora.md) and the model stays frozen."
    )
    checkpoint: Checkpoint = setting(
        Checkpoint(), "A [checkpoint](checkpoints.md) is always written at the end, and by default every half hour."
    )
    export: Export | None = setting(
        None,
        "With this table, even an empty one, the run [exports its model](exporting.md#exporting) at its end, to a "
        "folder like `exports/step-00000100`. No export is ever deleted.",
    )
    backend: Intents = setting(
        Intents(),
        "This table says what the job wants of its platform. [Backends](backends.md#backend) shows what each platform "
        "makes of each key.",
    )
    output: Output = setting(Output(), "This table says where the run writes, and to which trackers.")
    env: dict[str, str] = setting(
        {},
        'The workers get these variables as they are written: `MY_VARIABLE = "value"`. Variables that a launcher '
        "sets, such as `RANK` and `MASTER_ADDR`, are refused. `PATH`, `PYTHONPATH` and `LD_LIBRARY_PATH` go before "
        "what is there. A run records only the platforms' own variables, and a script holds no "
        "[secret](launching.md#secrets).",
    )
    unsettled: dict[str, str | bool] = setting(
        {},
        'This table lists what [an import](importing.md#what-stops-a-run) could not settle, as `KEY = "the reason"`. '
        "`xb train` refuses the job until each line is deleted or set to `false`.",
    )

    #: The keys that the file gave as "auto". The loader sets this.
    _auto_keys: tuple[str, ...] = PrivateAttr(())
    #: This is no key, so that a rendered script leaves the choice to the machine that has the data.
    _inferred_task: InferredTask = PrivateAttr(InferredTask())

    @property
    def inferred_task(self) -> InferredTask:
        return self._inferred_task

    def with_inferred_task(self, task: InferredTask) -> Self:
        """Return a copy that is trained with `task`, unless it sets `train.objective`."""
        job = self.model_copy()
        job._inferred_task = task
        return job

    @property
    def auto_keys(self) -> tuple[str, ...]:
        """The keys that are "auto". Until the planner has chosen them, they have their defaults."""
        return tuple(key for key in self._auto_keys if not self.is_set(key))

    @property
    def unsettled_keys(self) -> list[str]:
        """The keys of `[unsettled]` that are still open. The user closes one by deleting it or setting it to false."""
        return [key for key, reason in self.unsettled.items() if reason]

    def is_set(self, key: str) -> bool:
        """Return whether the dotted key has been given a value, even its default one."""
        table, name = key.split(".")
        return name in getattr(self, table).model_fields_set

    def without_secrets(self) -> Self:
        """Return a copy that is safe to store: `[env]` keeps only known platform settings, such as `NCCL_DEBUG`."""
        return self.model_copy(update={"env": platform_variables(self.env)})

    @field_validator("env")
    @classmethod
    def _validate_env(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, value in variables.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                # Such a name may be a whole NAME=VALUE, whose value may be a secret.
                shown = re.sub(r"[=:].*", f"={HIDDEN}", name, flags=re.DOTALL)
                raise ValueError(f"has {shown!r}, which is not a variable name. Use letters, digits and underscores")
            if name in LAUNCHER_VARIABLES or name.startswith(SCRIPT_VARIABLES):
                raise ValueError(f"has {name}, which the launcher sets for each worker. Use the [cluster] table")
            if "\0" in value:
                raise ValueError(f"has a NUL character in {name}, which no variable can hold. Remove it")
        return variables

    def with_values(self, **tables: DocumentTable) -> "Job":
        """Return a copy with some keys changed, as in `job.with_values(train={"steps": 3})`. Nothing is validated."""
        changed_tables = {}
        for name, values in tables.items():
            table = getattr(self, name)
            changed_tables[name] = table.model_copy(update=values)
        return self.model_copy(update=changed_tables)

    # The properties below are valid once `resolve_layout` has filled in the devices and the batch.

    @property
    def world_size(self) -> int:
        """The number of ranks on all nodes."""
        assert self.cluster.devices_per_node is not None
        return self.cluster.nodes * self.cluster.devices_per_node

    @property
    def dp(self) -> int:
        """The number of data-parallel replicas."""
        return self.world_size // self.parallel.ranks_per_replica

    @property
    def global_batch_size(self) -> int:
        """The number of samples in one update."""
        assert self.train.global_batch_size is not None
        return self.train.global_batch_size

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that each data-parallel replica runs per update."""
        return self.global_batch_size // (self.train.micro_batch_size * self.dp)
