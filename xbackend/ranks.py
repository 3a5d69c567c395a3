"""From a launcher's variables to this process's place in the job."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from xbackend.errors import InputError

#: Prefixes of the variables by which `xb` knows that a launcher has started it.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "MS_ROLE", "PADDLE_", "TORCHELASTIC_")


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    #: torch.distributed's `init_method`. A process that is alone needs none.
    rendezvous: str | None = None


def is_bystander(variables: Mapping[str, str] = os.environ) -> bool:
    """msrun starts the command once more as its scheduler, with rank 0's number. That copy must do nothing."""
    return variables.get("MS_ROLE") == "MS_SCHED"


def without_launcher(variables: Mapping[str, str]) -> dict[str, str]:
    """The environment for a command that starts workers of its own, from a process that a launcher may have started."""
    return {name: value for name, value in variables.items() if not name.startswith(_LAUNCHER_VARIABLES)}


def launcher_rank_info(variables: Mapping[str, str] = os.environ) -> RankInfo | None:
    """Where a launcher put this process, or None if no launcher started it."""

    def text(name: str) -> str:
        if not variables.get(name):
            raise InputError(f"a launcher seems to have started this process, but {name} is not set. Set it.")
        return variables[name]

    def number(name: str) -> int:
        if not text(name).isdigit():
            raise InputError(f"{name}={variables[name]} must be a whole number.")
        return int(variables[name])

    def local_size(world_size: int, master: str, *names: str) -> int:
        """Where the launcher does not say, only a master on loopback shows that all workers share a machine."""
        is_loopback = master in ("localhost", "::1") or master.startswith("127.")
        return next((number(name) for name in names if name in variables), world_size if is_loopback else 1)

    if variables.get("MS_ROLE") == "MS_WORKER":
        world_size = number("MS_WORKER_NUM")
        address = f"tcp://{text('MS_SCHED_HOST')}:{number('MS_SCHED_PORT')}"
        # msrun does not tell its workers how many share the machine; a rendered script does.
        size = local_size(world_size, text("MS_SCHED_HOST"), "LOCAL_WORLD_SIZE")
        return RankInfo(number("RANK_ID"), world_size, number("DEVICE_ID"), size, address)
    if "PADDLE_GLOBAL_RANK" in variables and "LOCAL_RANK" not in variables:
        places = map(number, ("PADDLE_GLOBAL_RANK", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE"))
        rank, world_size, local_rank, size = places
        # With one node and no --master, it names no address but the workers' own.
        address = variables.get("PADDLE_MASTER") or text("PADDLE_TRAINER_ENDPOINTS").partition(",")[0]
        return RankInfo(rank, world_size, local_rank, size, f"tcp://{address}")
    # RANK and WORLD_SIZE alone are not enough: cluster schedulers set them for whole machines.
    if "RANK" in variables and "LOCAL_RANK" in variables:
        world_size = number("WORLD_SIZE")
        number("MASTER_PORT")
        size = local_size(world_size, text("MASTER_ADDR"), "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
        return RankInfo(number("RANK"), world_size, number("LOCAL_RANK"), size, "env://")
    return None
