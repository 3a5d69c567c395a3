"""From a command to its launcher's options, its program and the program's own words."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xbackend.dialects import values
from xbackend.dialects.deepspeed import read_accelerate
from xbackend.dialects.draft import Draft, Known, Origin, derived
from xbackend.dialects.settings import Settings, Table, flags_of, is_flag, why_unknown
from xbackend.dialects.shell.reader import Command
from xbackend.dialects.shell.values import Text
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import Value
from xbackend.findings import Place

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
_SBATCH = re.compile(r"#SBATCH\s+(?:--(nodes|gpus-per-node|gres|ntasks-per-node)[= ]\s*|-(N)\s*)(\S+)")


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
    options = [word for word in command.words[start + 1 : end] if not re.fullmatch("-[a-zA-Z]", str(word))]
    return Launch(command, launcher, command.words[:start], options, texts[end], command.words[end + 1 :])


def _launcher(name: str) -> str | None:
    return name if name in _PROGRAMS else "python" if re.fullmatch(r"python[\d.]*", name) else None


def slurm_header(text: str, file: str) -> dict[str, Known]:
    found = {}
    for number, line in enumerate(text.split("\n"), 1):
        if (option := _SBATCH.match(line)) and (amount := re.search(r"(?:^|:)([0-9]{1,6})$", option[3])):
            name = {"gres": "gpus-per-node"}.get(option[1], option[1] or "nodes")
            found[name] = Known(int(amount[1]), Origin("stated", f"#SBATCH --{name}", Place(file, number, line)))
    return found


def read_launcher(launch: Launch, draft: Draft, slurm: Mapping[str, Known], replaced: Mapping[str, Value]) -> None:
    given = flags_of(launch.options, draft)
    options = Settings(given, draft, replaced)
    for value in given:
        if (
            value.gap
            and value.gap.unknown == "unset"
            and not value.gap.text.startswith(("$SLURM_", "$MASTER_", "$NODE_R"))
        ):
            draft.say(
                "warning",
                f"{value.name} gets no value: {why_unknown(value)}",
                value.gap.place,
                "set it, or check its spelling",
            )
    known = Settings((v for v in given if not v.gap), Draft(draft.place, draft.root), replaced)

    def amount(names: str) -> Known | None:
        found = known.take(names, values.count)
        return found if found is None else options.take(names, values.count)

    def listed(names: str) -> Known | None:
        found = known.take(names, lambda value: re.findall(r"\d+", values.text(value).rpartition(":")[2]))
        return options.take(names, lambda _: len(found.value)) if found else None

    nodes, each = amount("nnodes num-nodes num-machines"), amount("nproc-per-node local-worker-num num-gpus")
    world, is_open = amount("worker-num num-processes"), options.has("nnodes", "num-nodes", "num-machines", "hostfile")
    each = each or (listed("gpus devices include gpu-ids") if not world else None)
    if options.has("config-file") and launch.launcher == "accelerate":
        named = options.take("config-file", values.path, key="")
        if config := open_side_file(draft, named, "the device count, the global batch and the ZeRO stage are"):
            stated = read_accelerate(config, draft)
            world, nodes = world or stated[0], nodes or stated[1]
        is_open = is_open or not (config or world)
    if launch.launcher == "accelerate":
        read_accelerate(options, draft, from_flags=True)
    is_srun = any(str(word) == "srun" for word in launch.wrapper)
    if launch.launcher == "python" and not launch.wrapper and not launch.command.words[0].gap:
        each, nodes = derived(1, "plain python starts one process"), derived(1, "plain python starts one process")
    elif launch.launcher == "python" and is_srun:
        each, nodes = slurm.get("ntasks-per-node") or slurm.get("gpus-per-node"), slurm.get("nodes")
    elif nodes is None and not world and (is_srun or is_open):
        nodes = slurm.get("nodes")
    elif nodes is None and not world and launch.launcher != "python":
        nodes = derived(1, f"{launch.launcher} is given no other nodes")
    if each is None and world is None and launch.launcher != "python":
        visible = (
            draft.values.get("backend.visible_devices") if not options.has("nproc-*", "num-*", "config-*") else None
        )
        each = slurm.get("gpus-per-node") or (visible.but(len) if visible and launch.launcher != "torchrun" else None)
    if world and not each and not nodes and (world.value <= 8 or (launch.launcher == "accelerate" and not is_open)):
        nodes = derived(1, f"{world.value} workers, and no other nodes", world)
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
