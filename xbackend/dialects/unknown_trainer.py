"""Import as much as possible from a trainer that xbackend has no dedicated importer for.

Such a job cannot be trained, but `xb check` can still check its batch sizes and parallel degrees, which are read by
their usual flag names.
"""

import re
from collections.abc import Mapping

from xbackend.dialects.draft import JobDraft, SourcedValue
from xbackend.dialects.settings import FlagMapping, Names, Settings, UnmappedFlags, to_tuple
from xbackend.dialects.shell.values import SymbolicText
from xbackend.dialects.values import Setting, as_float, as_path, as_positive_int, as_precision, as_text

_BATCH_NAMES = ("train-batch-size", "per-device-train-batch-size", "micro-batch-size", "batch-size")
_STEP_NAMES = ("max-train-steps", "max-steps", "train-iters", "max-iter")
_EPOCH_NAMES = ("num-train-epochs", "num-epochs", "epochs")
_USUAL_FLAGS = (
    FlagMapping(_BATCH_NAMES, "train.micro_batch_size", as_positive_int),
    FlagMapping("global-batch-size", "train.global_batch_size", as_positive_int),
    FlagMapping("gradient-accumulation-steps", "train.accumulation_steps", as_positive_int),
    FlagMapping(("learning-rate", "lr"), "optimizer.lr", as_float),
    FlagMapping(("mixed-precision", "fp-item"), "train.precision", as_precision),
    FlagMapping(("max-seq-length", "seq-length", "cutoff-len"), "data.seq_len", as_positive_int),
    FlagMapping(("rank", "lora-rank", "lora-r"), "lora.rank", as_positive_int),
    FlagMapping(
        ("model-parallel-size", "tensor-parallel-degree", "mp-degree", "tp-size"), "parallel.tp", as_positive_int
    ),
    FlagMapping(("pipeline-parallel-degree", "pp-degree"), "parallel.pp", as_positive_int),
    FlagMapping(("virtual-pp-degree", "vpp-degree"), "parallel.virtual_stages", as_positive_int),
    FlagMapping(("sp-size", "cp-size"), "parallel.cp", as_positive_int),
    FlagMapping("output-dir", "output.dir", as_path),
    FlagMapping(_STEP_NAMES, "train.steps", as_positive_int),
)
_UNMAPPED = UnmappedFlags(no_effect={"its trainer is unknown": "*"})
#: How a benchmark's `run_mode`, such as `DP2_MP4_PP2`, spells each degree.
_DEGREES_IN_RUN_MODE = {"parallel.tp": "[MT]P", "parallel.pp": "PP", "parallel.virtual_stages": "VPP"}


def matches_flags(flags: Settings) -> bool:
    """Whether the flags give a batch size and a learning rate, which any trainer needs."""
    return flags.has(*_BATCH_NAMES) and flags.has("learning-rate", "lr")


def import_job(flags: Settings, draft: JobDraft, program: str) -> None:
    """Read the sizes, and stop the job from training."""
    draft.add_error("model.family", f"{program} is not a trainer that can be imported", fix="write a job file")
    read_sizes(flags, draft)


def read_sizes(flags: Settings, draft: JobDraft) -> None:
    """Read the flags that have usual names, and report all others as having no effect."""
    for flag in _USUAL_FLAGS:
        flags.copy_to_job(_add_dotted_aliases(flags, flag.names), flag.key, flag.convert)
    if "train.steps" not in draft.values:
        flags.copy_to_job(_add_dotted_aliases(flags, _EPOCH_NAMES), "train.epochs", as_float)

    for precision in ("bf16", "fp16"):
        enabled = flags.read_switch(_add_dotted_aliases(flags, precision))
        if enabled:
            draft.put("train.precision", enabled.with_value(precision))

    fsdp_size = flags.read(_add_dotted_aliases(flags, "fsdp-size"), as_positive_int, optional=True)
    if fsdp_size:
        draft.put("parallel.zero", fsdp_size.with_value(3))
    flags.report_unread(_UNMAPPED)


def _add_dotted_aliases(flags: Settings, names: Names) -> Names:
    """Return `names` plus the flags that end in one of them after a dot. For `lr`, that adds `--training.lr`."""
    spellings = list(to_tuple(names))
    for name in to_tuple(names):
        spellings += flags.list_unread(f"*.{name}")
    return tuple(spellings)


def read_benchmark(variables: Mapping[str, SymbolicText], draft: JobDraft, program: str) -> None:
    """Read one of PaddleNLP's benchmarks, which give their sizes to a shared script as environment variables."""
    settings = [Setting.from_words(name, [text], text.location) for name, text in variables.items() if text.fragments]
    flags = Settings(settings, draft, is_trainer=True)
    devices = flags.read("device-num", as_text, optional=True)
    run_mode = flags.read("run-mode", as_text, optional=True)

    if devices:
        _put_benchmark_devices(devices, draft)
    import_job(flags, draft, program)
    if not run_mode:
        return

    for key, spelling in _DEGREES_IN_RUN_MODE.items():
        # The lookbehind keeps `PP` from matching inside `VPP`.
        degree = re.search(f"(?<![A-Z]){spelling}([0-9]{{1,4}})", run_mode.value)
        if degree:
            draft.put_derived(key, int(degree[1]), "the name in run_mode", source=run_mode)


def _put_benchmark_devices(devices: SourcedValue, draft: JobDraft) -> None:
    """Read a name such as `N4C32`, which stands for 4 nodes with 32 devices in all."""
    counts = re.fullmatch("N([1-9][0-9]{0,4})C([1-9][0-9]{0,5})", devices.value)
    if not counts:
        return
    nodes = int(counts[1])
    world_size = int(counts[2])

    draft.world_size = devices.with_value(world_size)
    draft.put("cluster.nodes", devices.with_value(nodes))
    draft.put_derived("cluster.devices_per_node", world_size // nodes, "the devices / the nodes", source=devices)
