"""A trainer of no dialect. Its sizes are read by their usual names, so that its script can still be checked."""

import re
from collections.abc import Mapping

from xbackend.dialects import values
from xbackend.dialects.draft import Draft
from xbackend.dialects.settings import Direct, Settings, Table
from xbackend.dialects.shell.values import Text
from xbackend.dialects.values import Value

_BATCH = "train-batch-size per-device-train-batch-size micro-batch-size batch-size"
_USUAL: Direct = {
    _BATCH: ("train.micro_batch_size", values.count),
    "global-batch-size": ("train.global_batch_size", values.count),
    "gradient-accumulation-steps": ("train.accumulation_steps", values.count),
    "learning-rate lr": ("optimizer.lr", values.number),
    "mixed-precision fp-item": ("train.precision", values.precision),
    "max-seq-length seq-length cutoff-len": ("data.seq_len", values.count),
    "rank lora-rank lora-r": ("lora.rank", values.count),
    "model-parallel-size tensor-parallel-degree mp-degree tp-size": ("parallel.tp", values.count),
    "pipeline-parallel-degree pp-degree": ("parallel.pp", values.count),
    "virtual-pp-degree vpp-degree": ("parallel.virtual_stages", values.count),
    "sp-size cp-size": ("parallel.cp", values.count),
    "output-dir": ("output.dir", values.path),
}
_STEPS, _EPOCHS = "max-train-steps max-steps train-iters max-iter", "num-train-epochs num-epochs epochs"


def recognises(flags: Settings, program: str) -> bool:
    return flags.has(*_BATCH.split()) and flags.has("learning-rate", "lr")


def read(flags: Settings, draft: Draft, program: str) -> None:
    draft.unsettle("model.family", f"{program} is no trainer that can be read", draft.place, "write a job file")
    read_sizes(flags, draft)


def read_sizes(flags: Settings, draft: Draft) -> None:
    def with_sections(names: str) -> str:
        """Such as --training.lr."""
        return " ".join([names, *(found for name in names.split() for found in flags.left(f"*.{name}"))])

    flags.apply({with_sections(names): meaning for names, meaning in _USUAL.items()})
    flags.apply({with_sections(_STEPS): ("train.steps", values.count)})
    if "train.steps" not in draft.values:
        flags.apply({with_sections(_EPOCHS): ("train.epochs", values.number)})
    for name in ("bf16", "fp16"):
        if known := flags.on(with_sections(name)):
            draft.put("train.precision", known.instead(name))
    if shards := flags.take(with_sections("fsdp-size"), values.count, key=""):
        draft.put("parallel.zero", shards.instead(3))
    flags.finish(Table(no_effect={"its trainer is unknown": "*"}))


def read_benchmark(variables: Mapping[str, Text], draft: Draft, program: str) -> None:
    """PaddleNLP's benchmarks give a shared script their sizes as variables, some in names like DP1_MP8 or N4C32."""
    given = [Value.of_words(name, [text], text.pieces[0].place) for name, text in variables.items() if text.pieces]
    flags = Settings(given, draft, is_trainers=True)
    devices, mode = flags.take("device-num", values.text, key=""), flags.take("run-mode", values.text, key="")
    if devices and (counts := re.fullmatch("N([1-9][0-9]{0,4})C([1-9][0-9]{0,5})", devices.value)):
        draft.world = devices.instead(int(counts[2]))
        draft.put("cluster.nodes", devices.instead(int(counts[1])))
        draft.derive("cluster.devices_per_node", int(counts[2]) // int(counts[1]), "the devices / the nodes", devices)
    read(flags, draft, program)
    for name, key in (("[MT]P", "tp"), ("PP", "pp"), ("VPP", "virtual_stages")):
        if mode and (degree := re.search(f"(?<![A-Z]){name}([0-9]{{1,4}})", mode.value)):
            draft.derive(f"parallel.{key}", int(degree[1]), "the name in run_mode", mode)
