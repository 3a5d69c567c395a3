"""Import the flags of Megatron-LM, and of Megatron-DeepSpeed, MindSpeed, MindSpeed-LLM and MindSpeed-MM."""

import os
import re

from xbackend.dialects import common, megatron_flags
from xbackend.dialects.draft import JobDraft
from xbackend.dialects.megatron_models import read_language_model, read_lora_targets
from xbackend.dialects.megatron_schedule import read_schedule
from xbackend.dialects.mindspeed_mm import read_multimodal
from xbackend.dialects.settings import MAX_PATH_LENGTH, Settings
from xbackend.dialects.values import (
    as_bool,
    as_float,
    as_int,
    as_lowercase,
    as_path,
    as_positive_int,
    as_split,
    parse_blend,
)

#: The ZeRO stage for each of FSDP's sharding strategies. Any other strategy is stage 3.
_FSDP_ZERO_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2}
#: Megatron writes this file into a folder of its checkpoints.
_CHECKPOINT_TRACKER = "latest_checkpointed_iteration.txt"
_HF_CONFIG_FILES = ("config.json", "transformer/config.json")
_DEFAULT_EVAL_INTERVAL = 1000
_MAX_LAYER_COUNT_DIGITS = 9


def matches_flags(flags: Settings, program: str) -> bool:
    """Return whether the flags are Megatron's, judging by its names for the batch sizes and parallel degrees."""
    return flags.has(
        "micro-batch-size", "global-batch-size", "tensor-model-parallel-size", "pipeline-model-parallel-size"
    )


def import_job(flags: Settings, draft: JobDraft, program: str) -> None:
    """Fill in the draft from the trainer's flags."""
    flags.copy_all_to_job(megatron_flags.MAPPED)
    _read_sharding(flags, draft)
    _read_precision(flags, draft)
    common.read_betas(flags, draft)

    _read_timeout(flags, draft)
    if "optimizer.lr" not in draft.values and not flags.has("lr"):
        draft.add_error("optimizer.lr", "there is no --lr, which Megatron requires for training")

    read_schedule(flags, draft)
    _read_recompute(flags, draft)
    _warn_of_partial_checkpoints(flags, draft)
    _read_starting_weights(flags, draft)

    if flags.has("mm-model", "mm-data"):
        read_multimodal(flags, draft)
    else:
        read_language_model(flags, draft, program)
        _read_token_files(flags, draft)
        _read_document_boundaries(flags, draft)
        _read_evaluation(flags, draft)

    _read_lora(flags, draft)
    _read_layers_per_virtual_stage(flags, draft)
    _check_batch_formula(draft)
    flags.report_unread(megatron_flags.UNMAPPED)


def _read_timeout(flags: Settings, draft: JobDraft) -> None:
    minutes = flags.read("distributed-timeout-minutes", as_positive_int, optional=True)
    if minutes:
        draft.put("backend.timeout_seconds", minutes.with_value(60 * minutes.value))


def _read_sharding(flags: Settings, draft: JobDraft) -> None:
    """Set `parallel.zero` and the engine.

    The stage comes from `--zero-stage` under `--deepspeed`, unless DeepSpeed's config states one, or from FSDP's
    sharding strategy. Without FSDP, `--use-distributed-optimizer` means stage 1. The default is 0.
    """
    if flags.read_switch("deepspeed"):
        stage = flags.read("zero-stage", as_int, key="parallel.zero")
        if stage is not None and not draft.has_explicit_value("parallel.zero"):
            draft.values.pop("parallel.zero", None)
            draft.put("parallel.zero", stage)
    flags.mark_no_effect("zero-stage", "DeepSpeed is off")

    fsdp = flags.read_switch(("use-torch-fsdp2", "use-megatron-fsdp", "use-custom-fsdp"))
    if fsdp:
        strategy = flags.read("data-parallel-sharding-strategy", as_lowercase)
        strategy_name = strategy.value if strategy else ""
        draft.put("parallel.zero", fsdp.with_value(_FSDP_ZERO_STAGES.get(strategy_name, 3)))
        flags.mark_no_effect("use-distributed-optimizer", "FSDP shards the optimizer's state")
    else:
        distributed_optimizer = flags.read_switch("use-distributed-optimizer")
        if distributed_optimizer:
            draft.put("parallel.zero", distributed_optimizer.with_value(1))
        elif "parallel.zero" not in draft.values:
            draft.put("parallel.zero", distributed_optimizer.with_value(0))

    # Megatron's engine supports neither ZeRO 2 or 3 nor offloading. For those, xbackend chooses the engine later.
    if draft.get("parallel.zero", 0) <= 1 and not draft.get("memory.offload_optimizer"):
        draft.put_derived("parallel.engine", "megatron", "the trainer is based on Megatron")


def _read_precision(flags: Settings, draft: JobDraft) -> None:
    """Set `train.precision`, and for fp16 the loss scale."""
    common.read_half_precision(flags, draft)
    if flags.has("fsdp2-config-path") and not draft.has_explicit_value("train.precision"):
        draft.values.pop("train.precision", None)
        draft.add_error("train.precision", "the precision is in --fsdp2-config-path, which is not read")

    if draft.get("train.precision") == "fp16":
        flags.copy_to_job(("loss-scale", "initial-loss-scale"), "train.loss_scale", as_float, default=2.0**32)
        flags.copy_to_job("loss-scale-window", "train.loss_scale_window", as_positive_int)


def _read_recompute(flags: Settings, draft: JobDraft) -> None:
    """Read how much is recomputed, and in how many layers."""
    recompute_mode = flags.read("recompute-granularity", as_lowercase, key="memory.recompute")
    method = flags.read("recompute-method", as_lowercase)
    layers = flags.read("recompute-num-layers", as_int)

    # Either of Megatron's older switches overrides the granularity.
    recompute_activations = flags.read_switch("recompute-activations")
    if recompute_activations:
        recompute_mode = recompute_activations.with_value("selective")
    else:
        checkpoint_activations = flags.read_switch("checkpoint-activations")
        if checkpoint_activations:
            recompute_mode = checkpoint_activations.with_value("full")
    if recompute_mode is None:
        return

    # With the method `block`, Megatron recomputes only the first `layers` layers of each stage, which may be 0.
    is_by_block = recompute_mode.value == "full" and method is not None and method.value == "block"
    if is_by_block and layers is not None and layers.value == 0:
        draft.put("memory.recompute", layers.with_value("none"))
        return

    draft.put("memory.recompute", recompute_mode)
    if is_by_block:
        draft.put("memory.recompute_layers", layers)
    elif recompute_mode.value == "selective":
        message = "selective recompute keeps attention's result here, where Megatron's redoes attention alone"
        draft.note(message, recompute_mode.location)


def _warn_of_partial_checkpoints(flags: Settings, draft: JobDraft) -> None:
    """Warn of the flags that leave state out of Megatron's checkpoints."""
    names = [name for name in ("no-save-optim", "no-save-rng") if flags.has(name)]
    if not names:
        return

    shown = " and ".join(f"--{name}" for name in names)
    message = f"with {shown}, upstream's checkpoints cannot resume exactly. Here they always do"
    first_flag = flags.read_switch(names[0])
    draft.warn(message, first_flag.location, fix="remove it, if the script is still to run upstream")

    reason = "a checkpoint always holds the whole state"
    flags.mark_no_effect(tuple(names), reason)
    # Reading the first flag, to get its line, has recorded it as mapped.
    draft.flag_outcomes[f"--{names[0]}"] = f"no effect: {reason}"


def _read_starting_weights(flags: Settings, draft: JobDraft) -> None:
    """Set `model.source` from `--load`, which must be a transformers or diffusers folder.

    Scripts often pass the same folder to `--load` and `--save` only to resume. If that folder has no Megatron
    checkpoint and there is no `--finetune`, the flag is ignored.
    """
    loads_from_save_folder = flags.has("load") and flags.peek_text("load") == flags.peek_text("save")
    has_weights = flags.has("finetune") or os.path.isfile(draft.root / flags.peek_text("load") / _CHECKPOINT_TRACKER)
    if loads_from_save_folder and not has_weights:
        flags.mark_no_effect("load", "a run resumes from its own newest checkpoint")
        return

    source = flags.read("load", as_path, key="model.source")
    if not source:
        return
    folder = draft.root / source.value
    if any(os.path.isfile(folder / name) for name in _HF_CONFIG_FILES):
        draft.put("model.source", source)
    else:
        message = f"{source.value} is not a transformers or diffusers folder, and Megatron's checkpoints cannot be read"
        fix = "--set model.source=FOLDER with the weights in that form, or --set model.init=random"
        draft.add_error("model.source", message, source.location, fix=fix)


def _read_token_files(flags: Settings, draft: JobDraft) -> None:
    """Read the paths of the training and validation data, and the tokenizer if it is a local folder."""
    paths = flags.read(("data-path", "train-data-path"), as_path, key="data.path")
    if paths:
        draft.put("data.path", paths.with_value(parse_blend(paths.value)))
    flags.copy_to_job("split", "data.split", as_split)
    flags.copy_to_job("valid-data-path", "eval.path", as_path)

    tokenizer = flags.peek_text("tokenizer-name-or-path")[:MAX_PATH_LENGTH]
    if flags.has("tokenizer-name-or-path") and os.path.isdir(draft.root / tokenizer):
        flags.copy_to_job("tokenizer-name-or-path", "data.tokenizer", as_path)


def _read_document_boundaries(flags: Settings, draft: JobDraft) -> None:
    """Read the three flags that act at the end of a document, and warn where upstream's own trainers disagree."""
    flags.copy_to_job("reset-attention-mask", "data.reset_attention_mask", as_bool)
    flags.copy_to_job("reset-position-ids", "data.reset_position_ids", as_bool)
    flags.copy_to_job("eod-mask-loss", "data.eod_mask_loss", as_bool)

    # Rotary attention depends only on distances, so restarting positions changes nothing between isolated documents.
    resets_only_positions = draft.get("data.reset_position_ids") and not draft.get("data.reset_attention_mask")
    if resets_only_positions and draft.get("model.family") == "llama":
        draft.warn(
            "--reset-position-ids restarts the rotary positions here, but Megatron-LM's rotary embedding ignores it",
            draft.values["data.reset_position_ids"].location,
            fix="add --reset-attention-mask to keep documents apart, or --set data.reset_position_ids=false",
        )


def _read_evaluation(flags: Settings, draft: JobDraft) -> None:
    """Read how often and how much to evaluate, if there is validation data."""
    eval_iters = flags.read("eval-iters", as_int, default=100)
    split = draft.get("data.split", [])
    splits_off_validation = len(split) > 1 and split[1] != 0
    has_validation = (
        splits_off_validation or "eval.path" in draft.values or draft.is_set_by_user("data.split", "eval.path")
    )

    if eval_iters and has_validation:
        # A shorter run never reaches Megatron's default interval.
        default_interval = None
        if draft.get("train.steps", _DEFAULT_EVAL_INTERVAL) >= _DEFAULT_EVAL_INTERVAL:
            default_interval = _DEFAULT_EVAL_INTERVAL
        flags.copy_to_job("eval-interval", "eval.every_steps", as_positive_int, default=default_interval)

        global_batch = draft.get("train.global_batch_size")
        if global_batch:
            samples = eval_iters.value * global_batch
            draft.put_derived("eval.max_samples", samples, "--eval-iters x the global batch", source=eval_iters)
    flags.mark_no_effect("eval-interval", "nothing is held out to evaluate on")


def _read_lora(flags: Settings, draft: JobDraft) -> None:
    """Fill in `[lora]`, if the script has `--lora-r` or `--lora-target-modules`."""
    if not flags.has("lora-r", "lora-target-modules"):
        return
    flags.copy_to_job("lora-r", "lora.rank", as_positive_int, default=16)
    flags.copy_to_job("lora-alpha", "lora.alpha", as_float, default=32)
    flags.copy_to_job("lora-dropout", "lora.dropout", as_float)
    read_lora_targets(flags, draft)


def _read_layers_per_virtual_stage(flags: Settings, draft: JobDraft) -> None:
    """Derive the number of virtual stages from the layers in each, or warn if the layers do not divide evenly."""
    layers_per_stage = flags.read("num-layers-per-virtual-pipeline-stage", as_positive_int)
    layer_count = flags.peek_text("num-layers")
    if not layers_per_stage or not layer_count.isdecimal():
        return

    layers = int(layer_count[:_MAX_LAYER_COUNT_DIGITS])
    pp = draft.get("parallel.pp", 1)
    stages, spare_layers = divmod(layers, pp * layers_per_stage.value)
    if spare_layers:
        message = (
            f"{layers_per_stage.origin.cause} is left out, because {layers} layers do not divide into "
            f"pp {pp} x virtual stages of {layers_per_stage.value} layers"
        )
        draft.warn(message, layers_per_stage.location, fix="--set parallel.virtual_stages=N")
        return

    reason = "layers / pp / layers per virtual stage"
    draft.put_derived("parallel.virtual_stages", stages, reason, source=layers_per_stage)


def _check_batch_formula(draft: JobDraft) -> None:
    """Note a global batch such as `$((WORLD_SIZE * MBS / TP))`, which forgets the pipeline stages."""
    batch = draft.values.get("train.global_batch_size")
    if not batch or not batch.location:
        return
    formula = batch.location.source
    divides_by_tp = re.search(r"/\W*TP\b", formula)  # Matches `/ TP`, `/$TP` and `/ ${TP}`.
    if divides_by_tp and "PP" not in formula:
        message = "the batch's formula divides by TP but not by PP, so more stages would mean more samples"
        draft.note(message, batch.location)
