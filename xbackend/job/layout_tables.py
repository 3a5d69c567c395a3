"""The schema of the job file's `[parallel]`, `[memory]` and `[cluster]` tables, as one pydantic model per table."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from xbackend.job.plugin_groups import EngineName
from xbackend.spec.table import NonEmptyStr, NonNegativeInt, PositiveInt, Table, setting


class Parallel(Table):
    """The `[parallel]` table."""

    engine: EngineName | None = setting(
        None,
        'The engine is `"megatron"`, `"deepspeed"`, `"mesh"` or a plug-in\'s.',
        if_absent="the first that can run the job",
    )
    tp: PositiveInt = setting(1, "Tensor parallelism splits each layer over this many ranks.")
    pp: PositiveInt = setting(1, "The pipeline has this many ranks.")
    cp: PositiveInt = setting(1, "Context parallelism splits each sequence over this many ranks.")
    ep: PositiveInt = setting(
        1,
        "[Expert parallelism](experts.md) spreads the experts over this many ranks, and must divide the replicas.",
    )
    virtual_stages: PositiveInt = setting(
        1, "Each rank of the pipeline holds this many stages. More than one interleaves the pipeline."
    )
    partition: Literal["uniform", "parameters"] = setting(
        "uniform", 'Stages get equal numbers of layers with `"uniform"`, or of parameters with `"parameters"`.'
    )
    sequence_parallel: bool = setting(False, "With true, the activations between tensor-parallel layers are split too.")
    zero: Annotated[int, Field(ge=0, le=3)] = setting(
        1,
        "The replicas shard nothing at 0, the optimizer's state at 1, the gradients too at 2, and the weights too at "
        "3.",
    )
    overlap_grad_reduce: bool | None = setting(
        None,
        "Gradients are reduced during the backward pass.",
        if_absent="on with several replicas; on deepspeed, from `zero = 2`",
    )
    overlap_param_gather: bool | None = setting(
        None, "Weights are gathered during the forward pass.", if_absent="on with several replicas"
    )
    bucket_elements: PositiveInt | None = setting(
        None, "This many gradient elements are reduced at once.", if_absent="the platform's"
    )

    @property
    def ranks_per_replica(self) -> int:
        """The number of ranks that together hold one copy of the model."""
        return self.tp * self.pp * self.cp

    @property
    def has_expert_groups(self) -> bool:
        """Whether the experts' replicas are other ranks than those of the dense weights.

        The experts are replicated over all of a stage's ranks that expert parallelism leaves, tensor-parallel ones too.
        """
        return self.ep > 1 or self.tp > 1


class Memory(Table):
    """The `[memory]` table."""

    recompute: Literal["none", "selective", "full"] = setting(
        "none",
        'With `"selective"` or `"full"`, activations are [recomputed](parallelism.md#recompute) in the backward pass.',
    )
    recompute_layers: PositiveInt | None = setting(
        None, "Only the first so many layers of each stage are recomputed.", if_absent="all"
    )
    offload_optimizer: bool = setting(
        False, "With true, master weights and moments stay on the host, and are updated there."
    )
    offload_parameters: bool = setting(
        False, "With true, the sharded weights stay on the host. This needs `parallel.zero = 3`."
    )
    frozen_dtype: Literal["float8", "nf4"] | None = setting(
        None,
        'With `"float8"`, [frozen weights](optimizers-and-memory.md#frozen-weights) are stored in 8 bits. With `"nf4"` '
        "they are stored in 4, which is [QLoRA](lora.md#qlora).",
    )
    swap_blocks: NonNegativeInt = setting(
        0, "The [frozen weights](optimizers-and-memory.md#frozen-weights) of this many blocks stay on the host."
    )
    text_encoder_4bit: bool = setting(
        False,
        "With true, a diffusion model's large text encoder is [loaded in 4 "
        "bits](optimizers-and-memory.md#frozen-weights).",
    )


class Cluster(Table):
    """The `[cluster]` table."""

    nodes: PositiveInt = setting(
        1, "The run spans this many machines. More than one needs a [rendered script](launching.md) or a launcher."
    )
    devices_per_node: PositiveInt | None = setting(
        None, "The run takes this many devices on each machine.", if_absent="see [`--devices`](commands.md#options)"
    )
    master_addr: NonEmptyStr | None = setting(None, "A rendered script reaches node 0 at this address.")
    master_port: Annotated[int, Field(ge=1, le=65535)] = setting(29500, "The ranks meet at this port of node 0.")
    min_nodes: PositiveInt | None = setting(
        None,
        "Under `--launcher torchrun-elastic`, the run goes on while at least this many nodes are left.",
        if_absent="`nodes`",
    )
    max_restarts: NonNegativeInt | None = setting(
        None,
        "After losing a rank, `xb train` or the elastic launcher [starts again](faults.md#restarts) up to this many "
        "times.",
        if_absent="0, or 3 for that launcher",
    )
    hardware: NonEmptyStr | None = setting(
        None,
        'The [planner](planning.md#hardware) plans for this device, which is a name such as `"h100-80gb"`, or a file.',
        if_absent="this machine's",
    )
    resource: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./:-]*$")] | None = setting(
        None, "A device has this name in Slurm's `--gres`, or on Kubernetes.", if_absent="the platform's"
    )
    image: NonEmptyStr | None = setting(
        None,
        "On [Kubernetes](launching.md#kubernetes), the pods run this container image.",
        if_absent="`xbackend:VERSION`",
    )
    volume_claim: NonEmptyStr | None = setting(
        None, "On [Kubernetes](launching.md#kubernetes), the pods share the storage of this claim."
    )

    @field_validator("master_addr")
    @classmethod
    def _reject_port(cls, address: str | None) -> str | None:
        # An IPv6 address has several colons.
        if address and address.count(":") == 1:
            raise ValueError("must be a host alone. Put the port in cluster.master_port")
        return address
