"""Parse the nodes, tasks and GPUs that a script requests in `#SBATCH` lines, or from srun or mpirun.

For example, `#SBATCH -N 4 --gres=gpu:a100:8` requests 4 nodes and 8 GPUs per node.
"""

import re
from dataclasses import dataclass

from xbackend.dialects.draft import SourcedValue, derived_value, stated_value
from xbackend.dialects.shell.values import SymbolicText
from xbackend.job.findings import SourceLocation

#: Maps each option of sbatch, srun and mpirun to the field of `Allocation` that it sets.
_FIELD_BY_OPTION = {
    "--nodes": "nodes",
    "-N": "nodes",
    "--ntasks": "tasks",
    "-np": "tasks",
    "-n": "tasks",
    "--ntasks-per-node": "tasks_per_node",
    "--tasks-per-node": "tasks_per_node",
    "-npernode": "tasks_per_node",
    "--gpus-per-node": "gpus_per_node",
    "--gres": "gpus_per_node",
}
_OPTION = re.compile(
    rf"""
    (?<!\S) (?P<option>{"|".join(_FIELD_BY_OPTION)}) [= ]? \s*
    (?:[\w-]+:)*  # The resource's type, such as `gpu:a100:` in `--gres=gpu:a100:8`.
    (?P<amount>[1-9][0-9]{{0,5}}) (?!\S)
    """,
    re.VERBOSE,
)
#: Only this many characters of a line are searched for options.
_MAX_SEARCHED_LENGTH = 2000


@dataclass(frozen=True)
class Allocation:
    """The requested resources, each with the option and line that requested it. None means not requested."""

    nodes: SourcedValue | None = None
    tasks: SourcedValue | None = None
    tasks_per_node: SourcedValue | None = None
    gpus_per_node: SourcedValue | None = None


def parse_options(options: str, location: SourceLocation) -> Allocation:
    """Return the resources that the options of srun or mpirun request, as in `-N 2 --ntasks=16`."""
    return Allocation(**_parse_amounts(options, location))


def parse_header(script: str, file: str) -> Allocation:
    """Return the resources that a script's `#SBATCH` lines request. A later line overrides an earlier one."""
    amounts: dict[str, SourcedValue] = {}
    for number, line in enumerate(script.split("\n"), start=1):
        if line.startswith("#SBATCH"):
            without_comment = line.removeprefix("#").partition("#")[0]
            amounts |= _parse_amounts(without_comment, SourceLocation(file, number, line))

    nodes = amounts.get("nodes")
    tasks_per_node = amounts.get("tasks_per_node")
    if nodes and tasks_per_node and "tasks" not in amounts:
        amounts["tasks"] = derived_value(nodes.value * tasks_per_node.value, "nodes x tasks per node", tasks_per_node)
    return Allocation(**amounts)


def _parse_amounts(options: str, location: SourceLocation) -> dict[str, SourcedValue]:
    """Return the amount that each known option requests, by the name of its field in `Allocation`."""
    amounts = {}
    for match in _OPTION.finditer(options[:_MAX_SEARCHED_LENGTH]):
        option = match["option"]
        amounts[_FIELD_BY_OPTION[option]] = stated_value(int(match["amount"]), option, location)
    return amounts


def build_sbatch_variables(allocation: Allocation) -> dict[str, SymbolicText]:
    """Return the environment variables that sbatch would set for this allocation, as shell values."""
    amount_by_variable = {
        "SLURM_NNODES": allocation.nodes,
        "SLURM_JOB_NUM_NODES": allocation.nodes,
        "SLURM_NTASKS": allocation.tasks,
        "SLURM_NPROCS": allocation.tasks,
        "SLURM_NTASKS_PER_NODE": allocation.tasks_per_node,
        "SLURM_GPUS_PER_NODE": allocation.gpus_per_node,
        "SLURM_GPUS_ON_NODE": allocation.gpus_per_node,
    }
    variables = {}
    for name, amount in amount_by_variable.items():
        if amount is not None:
            variables[name] = SymbolicText.known(amount.value, amount.location or SourceLocation(""))
    return variables
