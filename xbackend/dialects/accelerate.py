"""Import the options of `accelerate launch`, and the YAML file that its `--config_file` names."""

from dataclasses import dataclass

from xbackend.dialects.deepspeed import put_offload, read_deepspeed_config
from xbackend.dialects.draft import JobDraft, SourcedValue
from xbackend.dialects.settings import Settings, UnmappedFlags
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import as_float, as_int, as_path, as_positive_int, as_precision, as_yaml_word

_UNMAPPED = UnmappedFlags(no_effect={"`xb train` starts its own workers, and configures its engine from the job": "*"})


@dataclass(frozen=True)
class ConfigCounts:
    """The number of processes and of machines that accelerate's config file states."""

    processes: SourcedValue | None = None
    machines: SourcedValue | None = None


def read_accelerate(options: Settings, draft: JobDraft) -> ConfigCounts:
    """Set the engine and the precision in `draft`, from the launcher's options and then from its config file.

    Returns the config file's process and machine counts, which are None if there is no readable file.
    """
    uses_deepspeed = options.read_switch("use-deepspeed")
    _read_precision(options, draft)
    if uses_deepspeed:
        draft.put("parallel.engine", uses_deepspeed.with_value("deepspeed"))
        _read_deepspeed_settings(options, draft, prefix="")

    name = options.read("config-file", as_path, optional=True)
    config = open_side_file(draft, name, if_missing="the device count, the global batch and the ZeRO stage are unknown")
    if config is None:
        return ConfigCounts()
    return _read_config(config, draft)


def _read_config(config: Settings, draft: JobDraft) -> ConfigCounts:
    """Read accelerate's config file, whose `distributed_type` chooses the engine."""
    distribution = config.read("distributed-type", as_yaml_word)
    _read_precision(config, draft)

    if distribution and distribution.value == "deepspeed":
        draft.put("parallel.engine", distribution)
        _read_deepspeed_settings(config, draft, prefix="deepspeed-config.")
    elif distribution and distribution.value == "fsdp":
        # SHARD_GRAD_OP, or 2 in older configs, keeps the parameters unsharded as ZeRO 2 does.
        strategy = config.peek_text("fsdp-config.fsdp-sharding-strategy")
        zero_stage = 2 if "GRAD_OP" in strategy or "2" in strategy else 3
        draft.put("parallel.engine", distribution.with_value("mesh"))
        draft.put("parallel.zero", distribution.with_value(zero_stage))

    processes = config.read("num-processes", as_positive_int)
    machines = config.read("num-machines", as_positive_int, default=1)
    config.report_unread(_UNMAPPED)
    return ConfigCounts(processes, machines)


def _read_precision(settings: Settings, draft: JobDraft) -> None:
    """Read accelerate's precision, which counts only where the trainer's own flags state none."""
    precision = settings.read("mixed-precision", as_precision, key="train.precision")
    if precision:
        draft.fallbacks.setdefault("train.precision", precision)


def _read_deepspeed_settings(settings: Settings, draft: JobDraft, *, prefix: str) -> None:
    """Read what accelerate passes on to DeepSpeed. In a config file the names have a `prefix`."""
    settings.copy_to_job(f"{prefix}zero-stage", "parallel.zero", as_int)
    settings.copy_to_job(f"{prefix}gradient-accumulation-steps", "train.accumulation_steps", as_positive_int)
    settings.copy_to_job(f"{prefix}gradient-clipping", "optimizer.clip_grad_norm", as_float)
    put_offload(settings, draft, name=f"{prefix}offload-optimizer-device", key="memory.offload_optimizer")
    put_offload(settings, draft, name=f"{prefix}offload-param-device", key="memory.offload_parameters")

    config_name = settings.read(f"{prefix}deepspeed-config-file", as_path, optional=True)
    read_deepspeed_config(config_name, draft)
