"""The tables and keys of a job file. docs/job-file.md explains each, and a test holds the two together."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from xbackend.files.text import is_encoding
from xbackend.job.diffusion_tables import Diffusion, DiffusionData, Prepare, SampleSettings
from xbackend.job.plugin_groups import EngineName
from xbackend.job.variables import platform_variables
from xbackend.secrets import HIDDEN
from xbackend.spec.intents import Intents
from xbackend.spec.table import Count, Natural, NonNegative, Positive, Share, Table, Text

#: Keys that say the same thing in two ways. Setting one with --set removes the other.
ALTERNATIVES = (
    ("train.steps", "train.epochs"),
    ("train.global_batch_size", "train.accumulation_steps"),
    ("schedule.warmup_steps", "schedule.warmup_ratio"),
    ("schedule.decay_steps", "schedule.decay_epochs"),
    ("data.sizes", "data.resolutions"),
)

_OPTIMIZER_ALIASES = {"adamw_kahan": "adamw_optimi", "adamw8bitkahan": "adamw8bit_kahan", "adamw_8bit": "adamw8bit"}
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
#: How the names begin that a rendered script keeps for itself.
SCRIPT_VARIABLES = ("XB_JOB", "XB_STATUS")


class Model(Table):
    family: Text | None = None
    source: Text | None = None
    init: Literal["pretrained", "random"] | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    components: dict[str, Text] = Field(default_factory=dict)


class WeightedPath(Table):
    path: Text
    weight: Positive | None = None
    repeats: Count | None = None


class Data(DiffusionData):
    path: Annotated[list[WeightedPath], Field(min_length=1)] | None = None
    seq_len: Count = 512
    split: Annotated[list[NonNegative], Field(min_length=1, max_length=3)] = Field(default_factory=lambda: [1.0])
    named_splits: bool = True
    #: 1 chooses files by their endings alone, as the runs of checkpoint format 1 did.
    file_rules: Annotated[int, Field(ge=1, le=2)] = 2
    shuffle: bool = True
    tokenizer: Text | None = None
    text_key: Text = "text"
    encoding: Text = "utf-8"
    text_part_characters: Count | None = None
    cache: Text | None = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, label: str) -> str:
        if not is_encoding(label):
            raise ValueError(f'is "{label}", which names no encoding. Use one such as "gbk", "big5" or "windows-1252"')
        return label

    @field_validator("path", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        entries = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str | dict) for entry in entries):
            raise ValueError('must be a path, a list of paths, or a blend like [{ path = "a", weight = 3 }, ...]')
        return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("path")
    @classmethod
    def _all_or_no_weights(cls, entries: list[WeightedPath]) -> list[WeightedPath]:
        if len({entry.weight is None for entry in entries}) > 1:
            raise ValueError("gives only some paths a weight. Give one to all of them, or to none")
        return entries

    @field_validator("split")
    @classmethod
    def _something_to_train_on(cls, shares: list[float]) -> list[float]:
        if shares[0] == 0:
            raise ValueError("leaves nothing for training. The shares are [training, validation, test]")
        return shares

    @model_validator(mode="after")
    def _one_kind_of_bucket(self) -> Self:
        if self.sizes and self.resolutions:
            raise ValueError("gives both sizes and resolutions. Keep one")
        return self


class Train(Table):
    objective: Text | None = None
    steps: Count | None = None
    epochs: Positive | None = None
    max_epochs: Positive | None = None
    max_minutes: Positive | None = None
    micro_batch_size: Count = 1
    global_batch_size: Count | None = None
    accumulation_steps: Count | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    master_weights: bool | None = None
    fp32_gradients: bool = True
    loss_scale: Annotated[float, Field(ge=1)] = 65536.0
    loss_scale_window: Count = 1000
    skip_nonfinite: Natural = 0
    seed: Natural = 42

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("gives both steps and epochs. Keep one")
        return self


class Optimizer(Table):
    """Where betas or eps is None, it is the optimizer's own."""

    name: Text = "adamw"
    lr: NonNegative = 1e-4
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=4)] | None = None
    eps: Positive | None = None
    weight_decay: NonNegative = 0.1
    decay_1d: bool = False
    #: Muon and its kin update embeddings, the head and other matrices outside the blocks by a rule of their own.
    separate_embeddings: bool = True
    clip_grad_norm: NonNegative = 1.0
    options: dict[str, Any] = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _one_spelling(cls, name: str) -> str:
        return _OPTIMIZER_ALIASES.get(name.lower(), name.lower())


class Ema(Table):
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    start_step: Natural = 0
    warmup: bool = True


class Schedule(Table):
    kind: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Natural | NonNegative | None = None
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    round_warmup: bool = True
    warmup_start: Share = 0.0
    warmup_kind: Literal["linear", "log"] = "linear"
    offset: Annotated[int, Field(ge=-1, le=1)] = 0
    decay_steps: Count | None = None
    decay_epochs: Positive | None = None
    min_lr: NonNegative = 0.0

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("gives both warmup_steps and warmup_ratio. Keep one")
        return self

    @model_validator(mode="after")
    def _one_decay(self) -> Self:
        if self.decay_steps and self.decay_epochs:
            raise ValueError("gives both decay_steps and decay_epochs. Keep one")
        return self


class Eval(Table):
    path: Text | None = None
    captions: Text | None = None
    every_steps: Count | None = None
    every_epochs: Positive | None = None
    at_start: bool = False
    max_samples: Count = 256
    noise_levels: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1)] = Field(
        default_factory=lambda: [0.1, 0.3, 0.5, 0.7, 0.9]
    )


class Parallel(Table):
    engine: EngineName | None = None
    tp: Count = 1
    pp: Count = 1
    cp: Count = 1
    virtual_stages: Count = 1
    partition: Literal["uniform", "parameters"] = "uniform"
    sequence_parallel: bool = False
    zero: Annotated[int, Field(ge=0, le=3)] = 1
    overlap_grad_reduce: bool | None = None
    overlap_param_gather: bool | None = None
    bucket_elements: Count | None = None

    @property
    def ranks_per_replica(self) -> int:
        return self.tp * self.pp * self.cp


class Memory(Table):
    recompute: Literal["none", "selective", "full"] = "none"
    recompute_layers: Count | None = None
    offload_optimizer: bool = False
    offload_parameters: bool = False
    frozen_dtype: Literal["float8"] | None = None
    swap_blocks: Natural = 0
    text_encoder_4bit: bool = False


class Lora(Table):
    """None is the adapter's own value where there is one, and else the default."""

    rank: Count | None = None
    alpha: Positive | None = None
    rslora: bool | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    targets: Annotated[list[Text], Field(min_length=1)] | None = None
    adapter: Text | None = None

    @field_validator("targets", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


class Checkpoint(Table):
    every_steps: Count | None = None
    every_epochs: Positive | None = None
    every_minutes: NonNegative | None = None
    keep: Count | None = None
    background: bool = True
    resume: bool = True
    start_from: Text | None = None


class Export(Table):
    every_steps: Count | None = None
    every_epochs: Positive | None = None
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    format: Literal["diffusers", "comfyui"] | None = None
    ema: bool = False


class Cluster(Table):
    nodes: Count = 1
    devices_per_node: Count | None = None
    master_addr: Text | None = None
    master_port: Annotated[int, Field(ge=1, le=65535)] = 29500
    min_nodes: Count | None = None
    max_restarts: Natural | None = None
    hardware: Text | None = None
    resource: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./:-]*$")] | None = None
    image: Text | None = None
    volume_claim: Text | None = None

    @field_validator("master_addr")
    @classmethod
    def _no_port(cls, address: str | None) -> str | None:
        if address and address.count(":") == 1:
            raise ValueError("must be a host alone. Put the port in cluster.master_port")
        return address


class Output(Table):
    dir: Text | None = None
    log_every_steps: Count = 1
    tensorboard: bool = True
    wandb: bool = False
    visualdl: bool = False


#: The keys that `xb plan` searches, and that may be "auto".
CHOICES = (
    *(f"parallel.{key}" for key in ("engine", "tp", "pp", "cp", "zero", "sequence_parallel")),
    *("train.micro_batch_size", "memory.recompute"),
)


class Job(Table):
    model: Model = Model()
    data: Data = Data()
    prepare: Prepare = Prepare()
    diffusion: Diffusion = Diffusion()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    ema: Ema | None = None
    eval: Eval = Eval()
    sample: SampleSettings = SampleSettings()
    parallel: Parallel = Parallel()
    memory: Memory = Memory()
    cluster: Cluster = Cluster()
    lora: Lora | None = None
    checkpoint: Checkpoint = Checkpoint()
    export: Export | None = None
    backend: Intents = Intents()
    output: Output = Output()
    env: dict[str, str] = Field(default_factory=dict)
    unsettled: dict[str, str | bool] = Field(default_factory=dict)

    _automatic: tuple[str, ...] = PrivateAttr(())

    @property
    def automatic(self) -> tuple[str, ...]:
        """The keys that are "auto". Until the planner has chosen them, they have their defaults."""
        return tuple(key for key in self._automatic if not self.states(key))

    def states(self, key: str) -> bool:
        table, name = key.split(".")
        return name in getattr(self, table).model_fields_set

    def without_secrets(self) -> Self:
        """The job as a run may record it: of `[env]`, only the platforms' own variables are left."""
        return self.model_copy(update={"env": platform_variables(self.env)})

    @field_validator("env")
    @classmethod
    def _variables(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, value in variables.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                shown = re.sub(r"[=:].*", f"={HIDDEN}", name, flags=re.DOTALL)
                raise ValueError(f"has {shown!r}, which is no variable name. Use letters, digits and underscores")
            if name in LAUNCHER_VARIABLES or name.startswith(SCRIPT_VARIABLES):
                raise ValueError(f"has {name}, which the launcher sets for each worker. Use the [cluster] table")
            if "\0" in value:
                raise ValueError(f"has a NUL character in {name}, which no variable can hold. Remove it")
        return variables

    def with_values(self, **tables: dict[str, Any]) -> "Job":
        """A copy with some keys changed: `job.with_values(train={"steps": 3})`."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=values) for name, values in tables.items()}
        )

    # The properties below hold once `settle_layout` has filled in the devices and the batch.

    @property
    def world_size(self) -> int:
        assert self.cluster.devices_per_node is not None
        return self.cluster.nodes * self.cluster.devices_per_node

    @property
    def dp(self) -> int:
        return self.world_size // self.parallel.ranks_per_replica

    @property
    def global_batch_size(self) -> int:
        assert self.train.global_batch_size is not None
        return self.train.global_batch_size

    @property
    def micro_batches(self) -> int:
        """How many micro-batches each data-parallel replica runs per update."""
        return self.global_batch_size // (self.train.micro_batch_size * self.dp)
