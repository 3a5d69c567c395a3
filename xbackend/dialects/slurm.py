"""Parse the nodes, tasks and GPUs that a script requests in `#SBATCH` lines, or from srun or mpirun.

For example, `#SBATCH -N 4 --gres=gpu:a100:8` gives 4 "nodes" and 8 "gpus-per-node". Each amount is a `JobValue`: the
number in `value`, and the option and line (`Place`) that it came from. The script importer uses these to count a job's
devices.
"""

import re
from collections.abc import Mapping

from xbackend.dialects.draft import JobValue, derived, stated
from xbackend.dialects.shell.values import Text
from xbackend.job.findings import Place

#: Maps "nodes", "tasks", "tasks-per-node" and "gpus-per-node" to the requested amount. Any key may be absent.
Allocation = Mapping[str, JobValue]

_RESOURCE_BY_OPTION = {
    "--nodes": "nodes",
    "-N": "nodes",
    "--ntasks": "tasks",
    "-np": "tasks",
    "-n": "tasks",
    "--ntasks-per-node": "tasks-per-node",
    "--tasks-per-node": "tasks-per-node",
    "-npernode": "tasks-per-node",
    "--gpus-per-node": "gpus-per-node",
    "--gres": "gpus-per-node",
}
#: An option with its amount, which may follow a type, as in `--gres=gpu:a100:8`.
_OPTION = re.compile(rf"(?<!\S)({'|'.join(_RESOURCE_BY_OPTION)})[= ]?\s*(?:[\w-]+:)*([1-9][0-9]{{0,5}})(?!\S)")
#: Only this many characters of a line are searched for options.
_MAX_SEARCHED_LENGTH = 2000
_VARIABLES_BY_RESOURCE = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "tasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "tasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}


def parse_options(options: str, place: Place) -> dict[str, JobValue]:
    """Return the allocation that the options of sbatch, srun or mpirun ask for."""
    allocation = {}
    for option, amount in _OPTION.findall(options[:_MAX_SEARCHED_LENGTH]):
        allocation[_RESOURCE_BY_OPTION[option]] = stated(int(amount), option, place)
    return allocation


def parse_header(script: str, file: str) -> Allocation:
    """Return the allocation that a script's `#SBATCH` lines ask for."""
    allocation: dict[str, JobValue] = {}
    for number, line in enumerate(script.split("\n"), start=1):
        if line.startswith("#SBATCH"):
            without_comment = line[1:].partition("#")[0]
            allocation |= parse_options(without_comment, Place(file, number, line))

    nodes = allocation.get("nodes")
    tasks_per_node = allocation.get("tasks-per-node")
    if nodes and tasks_per_node and "tasks" not in allocation:
        allocation["tasks"] = derived(nodes.value * tasks_per_node.value, "nodes x tasks per node", tasks_per_node)
    return allocation


def sbatch_variables(allocation: Allocation) -> dict[str, Text]:
    """Return the variables that sbatch would set for this allocation, such as `SLURM_NNODES`, as shell values."""
    variables = {}
    for resource, amount in allocation.items():
        for name in _VARIABLES_BY_RESOURCE[resource]:
            variables[name] = Text.known(amount.value, amount.place or Place(""))
    return variables
