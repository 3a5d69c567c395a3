"""Work out how many nodes and devices another trainer's launch command uses, for `xb import`.

`trainers.read_launch` calls `read_launcher` once for each launch. For example,
`torchrun --nnodes 2 --nproc_per_node 8 train.py` gives `cluster.nodes = 2` and `cluster.devices_per_node = 8`.

The counts are found in three steps:

1. The launcher's own options give them, after the user's `--set flags.NAME=VALUE` have replaced those. accelerate's
   config file supplies what its options leave out. Plain `python` has no options: it is one process, or one for each
   task of `srun` or `mpirun`.
2. Missing counts are inferred. The devices per node come from the launcher's default (one for torchrun, else the
   visible devices), and then from the `#SBATCH` lines. The nodes come from `srun`, `mpirun` or `#SBATCH` if the launch
   may span nodes, and are otherwise usually one. `_infer_devices_per_node` and `_infer_nodes` have the exact rules.
3. If two counts are known by then, they give the third, since workers = nodes x devices per node.

A count that no source has stays None and is left out of the job. The script is never run, so an option such as
`--nnodes $NODES` may have an unknown value.
"""

import ipaddress
import re
from dataclasses import dataclass, replace

from xbackend.dialects import device_lists, slurm
from xbackend.dialects.accelerate import read_accelerate
from xbackend.dialects.command_line import explain_unknown, parse_flags
from xbackend.dialects.draft import JobDraft, SourcedValue, derived_value
from xbackend.dialects.launch_command import LaunchCommand
from xbackend.dialects.settings import Settings, UnmappedFlags, normalize_name
from xbackend.dialects.values import Converter, Setting, as_positive_int, as_text

# The launchers' names for each count, in normalized form: `nproc-per-node` matches `--nproc_per_node` too.
_NODE_COUNT_OPTIONS = ("nnodes", "num-nodes", "num-machines")
_PER_NODE_COUNT_OPTIONS = ("nproc-per-node", "local-worker-num", "num-gpus")
_TOTAL_COUNT_OPTIONS = ("worker-num", "num-processes")
_DEVICE_LIST_OPTIONS = ("gpus", "devices", "npus", "xpus", "gpu-ids")
_PORT_OPTIONS = ("master-port", "main-process-port")
#: The user's `--set flags.NAME` of these names go to the launcher, even where the script does not pass them.
_ADDABLE_OPTIONS = ("config-file", "nnodes", "nproc-per-node", "num-processes", "local-worker-num", "worker-num")
#: All launcher options that this module does not read are reported as having no effect.
_UNMAPPED = UnmappedFlags(no_effect={"`xb train` starts its own workers, and `xb render` chooses a launcher": "*"})

#: A cluster sets these variables, so a script that leaves them unset makes no mistake.
_CLUSTER_VARIABLE_PREFIXES = ("$SLURM_", "$MASTER_", "$NODE_R")
#: Matches a call of srun or mpirun, with its options if it has any.
_SCHEDULER_CALL = re.compile(r"\b(srun|mpirun)( .*|$)")
#: If only the total number of workers is known, and it is at most this, the job is assumed to run on one node.
_USUAL_DEVICES_PER_NODE = 8


@dataclass(frozen=True)
class _DeviceCounts:
    """The numbers of nodes, of devices per node, and of workers in total. None means not known so far."""

    nodes: SourcedValue | None = None
    per_node: SourcedValue | None = None
    total: SourcedValue | None = None


def read_launcher(launch: LaunchCommand, draft: JobDraft, allocation: slurm.Allocation) -> None:
    """Set `draft.world_size` and the `cluster.*` keys of `draft` from the launcher's part of a command.

    For accelerate, this also sets the engine and the precision. `allocation` is from the script's `#SBATCH` lines.
    """
    option_list = _parse_launcher_options(launch, draft)
    options = Settings(option_list, draft)
    _warn_of_unset_variables(option_list, draft)

    stated = _read_stated_counts(options)
    if launch.launcher == "accelerate":
        stated = _merge_accelerate_config(stated, options, draft)
    inferred = _infer_counts(launch, options, stated, draft=draft, allocation=allocation)
    counts = _derive_third_count(inferred)
    _warn_of_inconsistent_counts(counts, draft)

    draft.world_size = counts.total
    draft.put("cluster.nodes", counts.nodes)
    draft.put("cluster.devices_per_node", counts.per_node)
    _read_rendezvous(options, draft)
    options.report_unread(_UNMAPPED)


def _parse_launcher_options(launch: LaunchCommand, draft: JobDraft) -> list[Setting]:
    """Return the launcher's options, each once, with the user's `--set flags.NAME` in place of the script's."""
    user_flags = draft.context.user_flags
    option_by_name = {}
    for option in parse_flags(launch.options, draft):
        name = normalize_name(option.name)
        option_by_name[name] = user_flags.get(name, option)
    for name in _ADDABLE_OPTIONS:
        if name in user_flags:
            option_by_name[name] = user_flags[name]
    return list(option_by_name.values())


def _warn_of_unset_variables(option_list: list[Setting], draft: JobDraft) -> None:
    """Warn about options such as `--nnodes $NODSE`, whose variable neither the script nor a cluster sets."""
    for option in option_list:
        fragment = option.unknown_part
        if fragment is None or fragment.unknown_reason != "unset":
            continue
        if not fragment.text.startswith(_CLUSTER_VARIABLE_PREFIXES):
            message = f"{option.name} gets no value: {explain_unknown(fragment, draft)}"
            draft.warn(message, fragment.location, fix="set it, or check its spelling")


def _read_stated_counts(options: Settings) -> _DeviceCounts:
    """Return the counts that the launcher's options state. A number takes precedence over a list to be counted."""
    nodes = (
        _read_count(options, _NODE_COUNT_OPTIONS, as_positive_int)
        or _read_count(options, ("ips",), device_lists.count_addresses)
        or _read_count(options, ("include",), device_lists.count_included_hosts)
    )
    per_node = _read_count(options, _PER_NODE_COUNT_OPTIONS, as_positive_int)
    total = _read_count(options, _TOTAL_COUNT_OPTIONS, as_positive_int)
    if not per_node and not total:
        per_node = _read_count(options, ("include",), device_lists.count_included_devices)
    if not per_node and not total:
        per_node = _read_count(options, _DEVICE_LIST_OPTIONS, device_lists.count_listed_devices)
    return _DeviceCounts(nodes, per_node, total)


def _merge_accelerate_config(stated: _DeviceCounts, options: Settings, draft: JobDraft) -> _DeviceCounts:
    """Fill the gaps in `stated` from accelerate's config file. This also sets the engine and precision in `draft`."""
    in_config = read_accelerate(options, draft)
    return replace(stated, nodes=stated.nodes or in_config.machines, total=stated.total or in_config.processes)


def _read_count(options: Settings, names: tuple[str, ...], convert: Converter) -> SourcedValue | None:
    """Return the count from the first of the options `names` that has a usable value, or None.

    An unusable value, as in `--nproc_per_node auto` or `--nnodes $NODES`, is skipped without an error, because
    `xb train` can choose the devices itself.
    """
    for name in names:
        if options.can_read(name, convert):
            return options.read(name, convert)
    return None


def _infer_counts(
    launch: LaunchCommand, options: Settings, stated: _DeviceCounts, *, draft: JobDraft, allocation: slurm.Allocation
) -> _DeviceCounts:
    """Return the `stated` counts, completed from the scheduler's requests and the launcher's defaults."""
    step = _parse_scheduler_step(launch, draft)
    if launch.launcher == "python":
        counts = _count_python_processes(launch, step, allocation)
        if not counts.total:
            return counts  # Without a launcher, only a total number of tasks could say more about the nodes.
    elif stated.per_node or stated.total:
        counts = stated
    else:
        per_node = _infer_devices_per_node(launch, options, draft=draft, allocation=allocation)
        counts = replace(stated, per_node=per_node)

    are_nodes_determined = counts.nodes or (counts.total and counts.per_node)
    if are_nodes_determined:
        return counts
    return replace(counts, nodes=_infer_nodes(launch, options, counts, step=step, allocation=allocation))


def _parse_scheduler_step(launch: LaunchCommand, draft: JobDraft) -> slurm.Allocation | None:
    """Return what the `srun` or `mpirun` before the launcher requests, or None if the command has neither.

    A bare `srun` or `mpirun` gives an empty `Allocation`.
    """
    wrapper = " ".join(str(word) for word in launch.wrapper)
    call = _SCHEDULER_CALL.search(wrapper)
    if call is None:
        return None
    return slurm.parse_options(call[0], draft.location)


def _count_python_processes(
    launch: LaunchCommand, step: slurm.Allocation | None, allocation: slurm.Allocation
) -> _DeviceCounts:
    """Return the counts of a command that has no launcher: one process, unless srun or mpirun starts several."""
    if step is not None:
        return _count_scheduler_tasks(step, allocation)
    if launch.command.words[0].unknown_part:  # In `$LAUNCHER train.py`, the variable may be any launcher.
        return _DeviceCounts()
    one = derived_value(1, "plain python starts one process")
    return _DeviceCounts(nodes=one, per_node=one)


def _count_scheduler_tasks(step: slurm.Allocation, allocation: slurm.Allocation) -> _DeviceCounts:
    """Return the counts of `srun python` or `mpirun python`, where each task is a worker.

    The command's own options (`step`) take precedence over the `#SBATCH` lines (`allocation`). If neither has a number
    of tasks, there is one worker for each GPU.
    """
    nodes = step.nodes or allocation.nodes
    if step.tasks or step.tasks_per_node:
        per_node = step.tasks_per_node
        total = step.tasks
    else:
        per_node = allocation.tasks_per_node
        total = allocation.tasks
        if step.nodes and per_node:
            total = None  # The allocation's total is for all of its nodes, and the step may use fewer.

    if not per_node and not total:
        per_node = step.gpus_per_node or allocation.gpus_per_node
    return _DeviceCounts(nodes, per_node, total)


def _infer_devices_per_node(
    launch: LaunchCommand, options: Settings, *, draft: JobDraft, allocation: slurm.Allocation
) -> SourcedValue | None:
    """Return the devices per node of a launcher whose options give no usable count.

    Without such an option, torchrun starts one process, and the other launchers use every visible device. In all
    remaining cases the result is the GPUs per node of the `#SBATCH` lines, or None.
    """
    has_unusable_count = options.has("nproc-*", "num-gpus", "num-processes", "config-*", "include", "*worker-num")
    if has_unusable_count:
        return allocation.gpus_per_node
    if launch.launcher == "torchrun":
        return derived_value(1, "torchrun starts one process unless it is told otherwise")

    visible_devices = draft.values.get("backend.visible_devices")  # From CUDA_VISIBLE_DEVICES, for example.
    if visible_devices:
        return visible_devices.with_value(len(visible_devices.value))
    return allocation.gpus_per_node


def _infer_nodes(
    launch: LaunchCommand,
    options: Settings,
    counts: _DeviceCounts,
    *,
    step: slurm.Allocation | None,
    allocation: slurm.Allocation,
) -> SourcedValue | None:
    """Return the number of nodes where `counts` does not determine it, or None if it is unknown.

    A launch may span nodes if it runs under srun or mpirun, or has an option that can add nodes. It then gets the
    scheduler's node count, if there is one. Any other launch runs on one node if there is a reason to assume so.
    """
    may_span_nodes = step is not None or _may_name_other_nodes(options)
    if step is not None and step.nodes:
        return step.nodes
    if may_span_nodes and allocation.nodes:
        return allocation.nodes

    if counts.total:
        is_local_accelerate = launch.launcher == "accelerate" and not may_span_nodes
        if counts.total.value <= _USUAL_DEVICES_PER_NODE or is_local_accelerate:
            return derived_value(1, f"{counts.total.value} workers, and no other nodes", counts.total)
    elif not may_span_nodes and not _may_get_nodes_elsewhere(launch, options, counts):
        return derived_value(1, f"{launch.launcher} is given no other nodes")
    return None


def _may_get_nodes_elsewhere(launch: LaunchCommand, options: Settings, counts: _DeviceCounts) -> bool:
    """Return whether a file that the importer has not read may add nodes to the launch."""
    # Without a device count, deepspeed takes its nodes from a hostfile at a default path.
    may_use_hostfile = launch.launcher == "deepspeed" and not counts.per_node
    return may_use_hostfile or options.has("config-file")


def _may_name_other_nodes(options: Settings) -> bool:
    """Return whether any option can add nodes, even one whose value is unknown, such as `--include "$HOSTS"`."""
    if options.has(*_NODE_COUNT_OPTIONS, "hostfile", "ips"):
        return True
    return options.has("include") and not options.peek_text("include").startswith("localhost:")


def _derive_third_count(counts: _DeviceCounts) -> _DeviceCounts:
    """If exactly two of the counts are known, compute the third. It stays None if the division is not exact."""
    if counts.nodes and counts.per_node and not counts.total:
        return replace(counts, total=derived_value(counts.nodes.value * counts.per_node.value, "nodes x devices"))
    if counts.total and counts.nodes and not counts.per_node:
        return replace(counts, per_node=_divide_workers(counts.total, counts.nodes))
    if counts.total and counts.per_node and not counts.nodes:
        return replace(counts, nodes=_divide_workers(counts.total, counts.per_node))
    return counts


def _divide_workers(total: SourcedValue, divisor: SourcedValue) -> SourcedValue | None:
    """Return `total / divisor`, or None if that leaves a remainder."""
    if total.value % divisor.value:
        return None
    return derived_value(total.value // divisor.value, f"{total.value} workers / {divisor.value}", total)


def _warn_of_inconsistent_counts(counts: _DeviceCounts, draft: JobDraft) -> None:
    """Warn unless the workers fill all nodes equally. `counts` is the result of `_derive_third_count`."""
    if not counts.total or draft.is_set_by_user("cluster.devices_per_node"):
        return

    if counts.nodes and counts.per_node:
        devices = counts.nodes.value * counts.per_node.value
        if devices == counts.total.value:
            return
        problem = f"but {counts.nodes.value} nodes x {counts.per_node.value} devices = {devices}"
    elif counts.nodes:
        problem = f"which do not divide among {counts.nodes.value} nodes"
    elif counts.per_node:
        problem = f"which do not fill nodes of {counts.per_node.value} devices"
    else:
        return

    message = f"the launch has {counts.total.value} workers, {problem}"
    draft.warn(
        message, counts.total.location, fix="make the counts agree, or use --devices N and --set cluster.nodes=N"
    )


def _read_rendezvous(options: Settings, draft: JobDraft) -> None:
    """Copy the master's port into the job, and also its host if that is an IP address and there are several nodes."""
    for name in _PORT_OPTIONS:
        if options.can_read(name, as_text):
            options.copy_to_job(name, "cluster.master_port", as_positive_int)
            break

    has_several_nodes = draft.get("cluster.nodes", 1) > 1
    if has_several_nodes and options.can_read("master-addr", _as_ip_address):
        options.copy_to_job("master-addr", "cluster.master_addr", _as_ip_address)


def _as_ip_address(setting: Setting) -> str:
    """Read an IPv4 or IPv6 address. Raises ValueError for anything else, such as a host name."""
    address = as_text(setting)
    ipaddress.ip_address(address)
    return address
