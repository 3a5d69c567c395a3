"""From a command to its launcher's options, its program and the program's own words."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xbackend.dialects import slurm, values
from xbackend.dialects.accelerate import read_accelerate
from xbackend.dialects.draft import Draft, Known, derived
from xbackend.dialects.settings import Settings, Table, flags_of, is_flag, plain, why_unknown
from xbackend.dialects.shell.script import Command
from xbackend.dialects.shell.values import Text
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import Value

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "paddle.distributed.launch": "paddle",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_PROGRAMS = ("torchrun", "msrun", "deepspeed", "accelerate")
_WRAPPERS = {"env", "nohup", "exec", "sudo", "srun", "mpirun", "numactl", "taskset", "timeout", "stdbuf", "setsid"}
_WRAPPERS |= {"nsys", "uv", "conda", "docker", "singularity", "command", "time"}
_TABLE = Table(no_effect={"`xb train` starts its own workers, and `xb render` chooses a launcher": "*"})
_SET_BY_A_CLUSTER = ("$SLURM_", "$MASTER_", "$NODE_R")
#: The nodes, the devices on each, and those in all.
_Counts = tuple[Known | None, Known | None, Known | None]
_LISTS = "gpus devices npus xpus gpu-ids"
#: Those that the user may supply, though the script has them not.
_SUPPLIED = ("config-file", "nnodes", "nproc-per-node", "num-processes", "local-worker-num", "worker-num")


@dataclass(frozen=True)
class Launch:
    command: Command
    #: One of `_PROGRAMS`, `paddle` or `python`.
    launcher: str
    #: Such as `srun` and its options.
    wrapper: Sequence[Text]
    options: Sequence[Text]
    program: str
    arguments: Sequence[Text]


def launch_of(command: Command) -> Launch | None:
    texts = [str(word) for word in command.words]
    names = [os.path.basename(text) for text in texts]
    if not (names[0] in _WRAPPERS or command.words[0].gap or _launcher(names[0])):
        return None
    start = next((index for index, name in enumerate(names) if _launcher(name)), 0)
    launcher = _launcher(names[start]) or "python"
    if "-m" in texts[start : start + 5] and (after := texts.index("-m", start) + 1) < len(texts):
        start, launcher = (after, _MODULES[texts[after]]) if texts[after] in _MODULES else (start, launcher)
    start += launcher == "accelerate" and texts[start + 1 : start + 2] == ["launch"]
    later = range(start + 1, len(texts))
    is_program = [texts[i].endswith(".py") or (texts[i - 1] in ("-m", "--module") and i - 1 > start) for i in later]
    if any(is_program):
        end = start + 1 + is_program.index(True)
    else:
        # The program is in a variable that is unknown, and stands after the value of the launcher's last option.
        end = next((i for i in later if not is_flag(command.words[i]) and not re.fullmatch("--[^=]*", texts[i - 1])), 0)
    if not end:
        return None
    options = [
        Text.of("--hostfile", word.pieces[0].place) if str(word) == "-H" else word
        for word in command.words[start + 1 : end]
        if not re.fullmatch("-[a-zA-GI-Z]", str(word))
    ]
    set_by_env = {
        name[1]: word.after(name.end()) for word in command.words[:start] if (name := re.match(r"(\w+)=", str(word)))
    }
    command = replace(command, exported={**command.exported, **set_by_env})
    return Launch(command, launcher, command.words[:start], options, texts[end], command.words[end + 1 :])


def _launcher(name: str) -> str | None:
    return name if name in _PROGRAMS else "python" if re.fullmatch(r"python[\d.]*", name) else None


def read_launcher(launch: Launch, draft: Draft, allocation: slurm.Allocation) -> None:
    given = flags_of(launch.options, draft)
    given += [draft.given.flags[name] for name in _SUPPLIED if name in draft.given.flags]
    given = list({plain(value.name): draft.given.flags.get(plain(value.name), value) for value in given}.values())
    options = Settings(given, draft)
    for value in given:
        if value.gap and value.gap.unknown == "unset" and not value.gap.text.startswith(_SET_BY_A_CLUSTER):
            message = f"{value.name} gets no value: {why_unknown(value, draft)}"
            draft.say("warning", message, value.gap.place, "set it, or check its spelling")
    known = Settings((value for value in given if not value.gap), Draft(draft.place, draft.root))
    nodes, each, world = _stated_counts(launch, options, known, draft)
    nodes, each, world = _implied_counts(launch, options, draft, allocation, nodes, each, world)
    if world and bool(each) != bool(nodes) and (part := each or nodes) and world.value % part.value == 0:
        other = derived(world.value // part.value, f"{world.value} workers / {part.value}", world)
        each, nodes = each or other, nodes or other
    draft.world = world or (derived(nodes.value * each.value, "nodes x devices") if nodes and each else None)
    draft.put("cluster.nodes", nodes)
    draft.put("cluster.devices_per_node", each)
    if known.has("master-port", "main-process-port"):
        options.apply({"master-port main-process-port": ("cluster.master_port", values.count)})
    if draft.get("cluster.nodes", 1) > 1 and re.fullmatch(r"\d[\d.]+", known.peek("master-addr")):
        options.apply({"master-addr": ("cluster.master_addr", values.text)})
    options.finish(_TABLE)


def _stated_counts(launch: Launch, options: Settings, known: Settings, draft: Draft) -> _Counts:
    """`known` are the options that have no unknown part."""

    def amount(names: str, kind: values.Kind = values.count) -> Known | None:
        return (known.take(names, kind) and options.take(names, kind)) or None

    def included(value: Value) -> int:
        """Per host of `host:0,1@other:0,1`, if all have as many."""
        counts = {len(re.findall(r"\d+", host.partition(":")[2])) for host in values.text(value).split("@")}
        return counts.pop() if len(counts) == 1 else 0

    nodes = amount("nnodes num-nodes num-machines") or amount("ips", lambda value: len(values.words(value)))
    nodes = nodes or amount("include", lambda value: values.text(value).count("@") + 1)
    each, world = amount("nproc-per-node local-worker-num num-gpus"), amount("worker-num num-processes")
    if not (each or world):
        each = amount("include", included) or amount(_LISTS, lambda value: len(re.findall(r"\d+", values.text(value))))
    if launch.launcher == "accelerate":
        read_accelerate(options, draft, from_flags=True)
        named = options.take("config-file", values.path, key="")
        if config := open_side_file(draft, named, "the device count, the global batch and the ZeRO stage are"):
            processes, machines = read_accelerate(config, draft)
            world, nodes = world or processes, nodes or machines
    return nodes, each, world


def _implied_counts(
    launch: Launch,
    options: Settings,
    draft: Draft,
    allocation: slurm.Allocation,
    nodes: Known | None,
    each: Known | None,
    world: Known | None,
) -> _Counts:
    """Fills in what a scheduler, the visible devices or the launcher's defaults tell."""
    wrapper = " ".join(map(str, launch.wrapper))
    spreader = re.search(r"\b(srun|mpirun) .*|\bsrun$", wrapper)
    asked = slurm.asked_in(spreader[0], draft.place) if spreader else {}
    if launch.launcher == "python" and spreader:
        # The step's own tasks replace the allocation's.
        step = {"nodes": allocation["nodes"]} if "nodes" in allocation else {}
        step = (step if asked.keys() & {"tasks", "tasks-per-node"} else dict(allocation)) | asked
        each, nodes = step.get("tasks-per-node"), step.get("nodes")
        world = None if each and nodes else step.get("tasks")
        each = each or (None if world else step.get("gpus-per-node"))
    elif launch.launcher == "python":
        one = None if launch.command.words[0].gap else derived(1, "plain python starts one process")
        return one, one, None
    is_open = bool(spreader) or options.has("nnodes", "num-nodes", "num-machines", "hostfile", "ips")
    has_count = options.has("nproc-*", "num-gpus", "num-processes", "config-*", "include", "*worker-num")
    if not (each or world or has_count or launch.launcher == "python"):
        visible = draft.values.get("backend.visible_devices")
        if launch.launcher == "torchrun":
            each = derived(1, "torchrun starts one process unless it is told otherwise")
        else:
            each = visible.but(len) if visible else allocation.get("gpus-per-node")
    elif not (each or world) and launch.launcher != "python":
        each = allocation.get("gpus-per-node")
    if nodes is None and not world and is_open:
        nodes = asked.get("nodes") or allocation.get("nodes")
    elif nodes is None and not world and not options.has("config-file") and (each or launch.launcher != "deepspeed"):
        nodes = derived(1, f"{launch.launcher} is given no other nodes")
    if world and not (each or nodes) and (world.value <= 8 or (launch.launcher == "accelerate" and not is_open)):
        nodes = derived(1, f"{world.value} workers, and no other nodes", world)
    return nodes, each, world
