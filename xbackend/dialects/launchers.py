"""The nodes and devices that a launcher's options, a scheduler or the launcher's defaults give a job."""

import re
from dataclasses import dataclass

from xbackend.dialects import slurm
from xbackend.dialects.accelerate import read_accelerate
from xbackend.dialects.command_line import explain_unknown, parse_flags
from xbackend.dialects.draft import Draft, JobValue, derived
from xbackend.dialects.launches import Launch
from xbackend.dialects.settings import Settings, UnmappedFlags, normalize_name
from xbackend.dialects.values import Converter, Setting, as_count, as_text, as_words

_UNMAPPED = UnmappedFlags(no_effect={"`xb train` starts its own workers, and `xb render` chooses a launcher": "*"})
#: A cluster sets these variables, so a script that leaves them unset makes no mistake.
_CLUSTER_VARIABLE_PREFIXES = ("$SLURM_", "$MASTER_", "$NODE_R")
#: The user's `--set flags.NAME` of these names go to the launcher, even where the script does not pass them.
_ADDABLE_OPTIONS = ("config-file", "nnodes", "nproc-per-node", "num-processes", "local-worker-num", "worker-num")
#: Where nothing tells the nodes, up to this many workers are taken to run on one.
_USUAL_DEVICES_PER_NODE = 8


@dataclass
class _DeviceCounts:
    """The counts that are known so far."""

    nodes: JobValue | None = None
    per_node: JobValue | None = None
    total: JobValue | None = None


def read_launcher(launch: Launch, draft: Draft, allocation: slurm.Allocation) -> None:
    """Put the launch's nodes, devices and rendezvous into the job."""
    settings = _launcher_settings(launch, draft)
    options = Settings(settings, draft)
    _warn_of_unset_variables(settings, draft)

    # A launcher's unknown option is no error, so each is first tried on a draft that is thrown away.
    known_settings = [setting for setting in settings if not setting.unknown_part]
    trial = Settings(known_settings, Draft(draft.place, draft.root))

    counts = _read_stated_counts(options, trial)
    if launch.launcher == "accelerate":
        in_config = read_accelerate(options, draft)
        counts.total = counts.total or in_config.processes
        counts.nodes = counts.nodes or in_config.machines
    counts = _add_implied_counts(counts, launch, options, draft=draft, allocation=allocation)
    _complete_counts(counts)

    draft.world_size = counts.total
    draft.put("cluster.nodes", counts.nodes)
    draft.put("cluster.devices_per_node", counts.per_node)

    if trial.has("master-port", "main-process-port"):
        options.map_flag("master-port main-process-port", "cluster.master_port", as_count)
    is_ip_address = re.fullmatch(r"\d[\d.]+", trial.peek("master-addr"))
    if is_ip_address and draft.get("cluster.nodes", 1) > 1:
        options.map_flag("master-addr", "cluster.master_addr", as_text)
    options.account_for_unread(_UNMAPPED)


def _launcher_settings(launch: Launch, draft: Draft) -> list[Setting]:
    """Return the launcher's options, each once, with the user's flags in place of the script's."""
    user_flags = draft.context.user_flags
    settings = {}
    for setting in parse_flags(launch.options, draft):
        name = normalize_name(setting.name)
        settings[name] = user_flags.get(name, setting)
    for name in _ADDABLE_OPTIONS:
        if name in user_flags:
            settings[name] = user_flags[name]
    return list(settings.values())


def _warn_of_unset_variables(settings: list[Setting], draft: Draft) -> None:
    for setting in settings:
        unknown = setting.unknown_part
        if unknown and unknown.unknown == "unset" and not unknown.text.startswith(_CLUSTER_VARIABLE_PREFIXES):
            message = f"{setting.name} gets no value: {explain_unknown(unknown, draft)}"
            draft.warn(message, unknown.place, fix="set it, or check its spelling")


def _read_stated_counts(options: Settings, trial: Settings) -> _DeviceCounts:
    """Read the counts from the options that `trial` shows to have a known and valid value."""

    def read_count(names: str, convert: Converter = as_count) -> JobValue | None:
        if not trial.read(names, convert):
            return None
        return options.read(names, convert) or None

    nodes = (
        read_count("nnodes num-nodes num-machines")
        or read_count("ips", _count_addresses)
        or read_count("include", _count_included_hosts)
    )
    per_node = read_count("nproc-per-node local-worker-num num-gpus")
    total = read_count("worker-num num-processes")
    if not per_node and not total:
        per_node = read_count("include", _count_included_devices)
    if not per_node and not total:
        per_node = read_count("gpus devices npus xpus gpu-ids", _count_listed_devices)
    return _DeviceCounts(nodes, per_node, total)


def _count_addresses(setting: Setting) -> int:
    return len(as_words(setting))


def _count_listed_devices(setting: Setting) -> int:
    return len(re.findall(r"\d+", as_text(setting)))


def _count_included_hosts(setting: Setting) -> int:
    """Count the hosts in deepspeed's `--include host:0,1@other:0,1`."""
    return as_text(setting).count("@") + 1


def _count_included_devices(setting: Setting) -> int:
    """Count each host's devices in deepspeed's `--include host:0,1@other:0,1`. Hosts that differ give 0."""
    counts = set()
    for host in as_text(setting).split("@"):
        devices = host.partition(":")[2]
        counts.add(len(re.findall(r"\d+", devices)))
    return counts.pop() if len(counts) == 1 else 0


def _add_implied_counts(
    counts: _DeviceCounts, launch: Launch, options: Settings, *, draft: Draft, allocation: slurm.Allocation
) -> _DeviceCounts:
    """Fill in what a scheduler, the visible devices or the launcher's defaults tell."""
    wrapper = " ".join(str(word) for word in launch.wrapper)
    scheduler_call = re.search(r"\b(srun|mpirun) .*|\bsrun$", wrapper)
    step = slurm.parse_options(scheduler_call[0], draft.place) if scheduler_call else {}

    if launch.launcher == "python" and scheduler_call:
        counts = _count_scheduler_tasks(step, allocation)
    elif launch.launcher == "python":
        if launch.command.words[0].unknown_part:  # The unknown word may be a launcher.
            return _DeviceCounts()
        one = derived(1, "plain python starts one process")
        return _DeviceCounts(nodes=one, per_node=one)
    elif not counts.per_node and not counts.total:
        counts.per_node = _default_devices_per_node(launch, options, draft=draft, allocation=allocation)

    may_span_nodes = bool(scheduler_call) or options.has("nnodes", "num-nodes", "num-machines", "hostfile", "ips")
    if counts.nodes is None and not counts.total:
        # Without a device count, deepspeed takes its nodes from a hostfile at a default path.
        may_use_hostfile = launch.launcher == "deepspeed" and not counts.per_node
        if may_span_nodes:
            counts.nodes = step.get("nodes") or allocation.get("nodes")
        elif not options.has("config-file") and not may_use_hostfile:
            counts.nodes = derived(1, f"{launch.launcher} is given no other nodes")

    total = counts.total
    if total and not counts.per_node and not counts.nodes:
        is_local_accelerate = launch.launcher == "accelerate" and not may_span_nodes
        if total.value <= _USUAL_DEVICES_PER_NODE or is_local_accelerate:
            counts.nodes = derived(1, f"{total.value} workers, and no other nodes", total)
    return counts


def _count_scheduler_tasks(step: slurm.Allocation, allocation: slurm.Allocation) -> _DeviceCounts:
    """Return the counts of `srun python` or `mpirun python`, where each task is a worker."""
    resources = dict(allocation)
    if "tasks" in step or "tasks-per-node" in step:
        # The step's own tasks replace the allocation's.
        resources = {name: amount for name, amount in allocation.items() if name == "nodes"}
    resources.update(step)

    counts = _DeviceCounts(nodes=resources.get("nodes"), per_node=resources.get("tasks-per-node"))
    if not (counts.nodes and counts.per_node):
        counts.total = resources.get("tasks")
    if not counts.per_node and not counts.total:
        counts.per_node = resources.get("gpus-per-node")
    return counts


def _default_devices_per_node(
    launch: Launch, options: Settings, *, draft: Draft, allocation: slurm.Allocation
) -> JobValue | None:
    """Return the devices per node of a launcher whose options give no known count."""
    has_unknown_count = options.has("nproc-*", "num-gpus", "num-processes", "config-*", "include", "*worker-num")
    if has_unknown_count:
        return allocation.get("gpus-per-node")
    if launch.launcher == "torchrun":
        return derived(1, "torchrun starts one process unless it is told otherwise")

    visible_devices = draft.values.get("backend.visible_devices")
    if visible_devices:
        return visible_devices.with_value(len(visible_devices.value))
    return allocation.get("gpus-per-node")


def _complete_counts(counts: _DeviceCounts) -> None:
    """Derive the third count where two are known."""
    total = counts.total
    if not total:
        if counts.nodes and counts.per_node:
            counts.total = derived(counts.nodes.value * counts.per_node.value, "nodes x devices")
    elif counts.nodes and not counts.per_node:
        counts.per_node = _divide_workers(total, counts.nodes)
    elif counts.per_node and not counts.nodes:
        counts.nodes = _divide_workers(total, counts.per_node)


def _divide_workers(total: JobValue, divisor: JobValue) -> JobValue | None:
    if total.value % divisor.value:
        return None
    return derived(total.value // divisor.value, f"{total.value} workers / {divisor.value}", total)
