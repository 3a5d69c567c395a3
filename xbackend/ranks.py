"""Read a worker's rank, the world size and the rendezvous address from its launcher's environment variables.

`launcher_rank_info` supports torchrun (whose variables DeepSpeed and accelerate also set), MindSpore's msrun, and
`paddle.distributed.launch`.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from xbackend.errors import InputError

#: Prefixes of the variables by which `xb` knows that a launcher has started it.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "MS_ROLE", "PADDLE_", "TORCHELASTIC_")


@dataclass(frozen=True)
class RankInfo:
    """A worker's rank among all the job's workers, and among those on its machine. The default is a lone process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    #: The number of workers on this machine.
    local_size: int = 1
    #: torch.distributed's `init_method`. A lone process needs none.
    rendezvous: str | None = None


def is_msrun_scheduler(variables: Mapping[str, str] = os.environ) -> bool:
    """Return whether this process is msrun's scheduler, which must do nothing.

    msrun starts the command once more than there are workers, and gives the extra copy rank 0's number.
    """
    return variables.get("MS_ROLE") == "MS_SCHED"


def without_launcher(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without a launcher's variables, for a subcommand that starts workers of its own."""
    return {name: value for name, value in variables.items() if not name.startswith(_LAUNCHER_VARIABLES)}


def launcher_rank_info(variables: Mapping[str, str] = os.environ) -> RankInfo | None:
    """Return the rank info that a launcher gave this process, or None if no launcher started it.

    Raises InputError if a launcher's variables are incomplete or malformed.
    """
    if variables.get("MS_ROLE") == "MS_WORKER":
        return _from_msrun(variables)
    if "PADDLE_GLOBAL_RANK" in variables and "LOCAL_RANK" not in variables:
        return _from_paddle(variables)
    # RANK and WORLD_SIZE alone are not enough: cluster schedulers set them for whole machines.
    if "RANK" in variables and "LOCAL_RANK" in variables:
        return _from_torch(variables)
    return None


def _from_msrun(variables: Mapping[str, str]) -> RankInfo:
    """Read the variables of MindSpore's launcher."""
    world_size = _required_number(variables, "MS_WORKER_NUM")
    host = _required_text(variables, "MS_SCHED_HOST")
    port = _required_number(variables, "MS_SCHED_PORT")
    # msrun does not tell its workers how many share the machine, but a rendered script does.
    local_size = _local_size(variables, ("LOCAL_WORLD_SIZE",), master_host=host, world_size=world_size)

    return RankInfo(
        rank=_required_number(variables, "RANK_ID"),
        world_size=world_size,
        local_rank=_required_number(variables, "DEVICE_ID"),
        local_size=local_size,
        rendezvous=f"tcp://{host}:{port}",
    )


def _from_paddle(variables: Mapping[str, str]) -> RankInfo:
    """Read the variables of Paddle's launcher."""
    return RankInfo(
        rank=_required_number(variables, "PADDLE_GLOBAL_RANK"),
        world_size=_required_number(variables, "PADDLE_GLOBAL_SIZE"),
        local_rank=_required_number(variables, "PADDLE_LOCAL_RANK"),
        local_size=_required_number(variables, "PADDLE_LOCAL_SIZE"),
        rendezvous=f"tcp://{_paddle_master(variables)}",
    )


def _paddle_master(variables: Mapping[str, str]) -> str:
    """Return the `host:port` at which Paddle's workers meet."""
    master = variables.get("PADDLE_MASTER")
    if master:
        return master
    # With one node and no --master, Paddle names no address but the workers' own.
    endpoints = _required_text(variables, "PADDLE_TRAINER_ENDPOINTS").split(",")
    return endpoints[0]


def _from_torch(variables: Mapping[str, str]) -> RankInfo:
    """Read the variables that torchrun sets, as do DeepSpeed's and accelerate's launchers."""
    world_size = _required_number(variables, "WORLD_SIZE")
    _required_number(variables, "MASTER_PORT")  # torch reads the port itself, but has a worse message for a bad one.
    host = _required_text(variables, "MASTER_ADDR")
    local_size = _local_size(variables, ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), master_host=host, world_size=world_size)

    return RankInfo(
        rank=_required_number(variables, "RANK"),
        world_size=world_size,
        local_rank=_required_number(variables, "LOCAL_RANK"),
        local_size=local_size,
        rendezvous="env://",
    )


def _local_size(variables: Mapping[str, str], names: tuple[str, ...], *, master_host: str, world_size: int) -> int:
    """Return the number of workers on this machine, from the first of the variables `names` that is set.

    If none is set, the result is `world_size` when the master's address is loopback, and otherwise 1.
    """
    for name in names:
        if name in variables:
            return _required_number(variables, name)

    # Other machines cannot reach a loopback address, so all workers must be on this one.
    if master_host in ("localhost", "::1") or master_host.startswith("127."):
        return world_size
    return 1


def _required_text(variables: Mapping[str, str], name: str) -> str:
    value = variables.get(name)
    if not value:
        raise InputError(f"a launcher seems to have started this process, but {name} is not set. Set it.")
    return value


def _required_number(variables: Mapping[str, str], name: str) -> int:
    value = _required_text(variables, name)
    if not value.isdecimal():
        raise InputError(f"{name}={value} must be a whole number.")
    return int(value)
