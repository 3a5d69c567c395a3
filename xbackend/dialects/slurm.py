"""The nodes and tasks that `#SBATCH` lines, srun and mpirun ask for."""

import re
from collections.abc import Mapping

from xbackend.dialects.draft import Known, Origin, derived
from xbackend.dialects.shell.values import Text
from xbackend.job.findings import Place

#: By `nodes`, `tasks`, `tasks-per-node` and `gpus-per-node`.
Allocation = Mapping[str, Known]
_NAMES = {
    **dict.fromkeys(("--nodes", "-N"), "nodes"),
    **dict.fromkeys(("--ntasks", "-np", "-n"), "tasks"),
    **dict.fromkeys(("--ntasks-per-node", "--tasks-per-node", "-npernode"), "tasks-per-node"),
    **dict.fromkeys(("--gpus-per-node", "--gres"), "gpus-per-node"),
}
_OPTION = re.compile(rf"(?<!\S)({'|'.join(_NAMES)})[= ]?\s*(?:[\w-]+:)*([1-9][0-9]{{0,5}})(?!\S)")
_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "tasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "tasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}


def asked_in(words: str, place: Place) -> dict[str, Known]:
    found = _OPTION.findall(words[:2000])
    return {_NAMES[name]: Known(int(amount), Origin("stated", name, place)) for name, amount in found}


def header(text: str, file: str) -> dict[str, Known]:
    found: dict[str, Known] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#SBATCH"):
            found |= asked_in(line[1:].partition("#")[0], Place(file, number, line))
    if "nodes" in found and (each := found.get("tasks-per-node")):
        found.setdefault("tasks", derived(found["nodes"].value * each.value, "nodes x tasks per node", each))
    return found


def variables_of(allocation: Allocation) -> dict[str, Text]:
    """Those that sbatch would set."""
    return {
        name: Text.of(known.value, known.origin.place or Place(""))
        for key, known in allocation.items()
        for name in _VARIABLES[key]
    }
