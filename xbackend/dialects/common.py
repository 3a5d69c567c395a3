"""Import the flags that several trainers share: Adam's betas, the run's length and the precision."""

from xbackend.dialects.draft import JobDraft, SourcedValue
from xbackend.dialects.settings import Names, Settings, to_tuple
from xbackend.dialects.values import as_float, as_positive_int

#: The reasons that flags for logging, for data loading and for kernels have no effect.
LOGGING_REASON = "metrics go to the run's folder and TensorBoard, or with output.wandb or output.visualdl there too"
LOADING_REASON = "samples are read ahead by a thread, from a cache"
KERNELS_REASON = "it only chooses a kernel, or how communication overlaps"

_DEFAULT_BETA1 = 0.9


def read_betas(
    flags: Settings,
    draft: JobDraft,
    *,
    beta1_names: Names = "adam-beta1",
    beta2_names: Names = "adam-beta2",
    default_beta2: float = 0.999,
) -> None:
    """Combine Adam's two beta flags into `optimizer.betas`.

    If the script states either flag, the pair replaces the betas that were assumed for a DeepSpeed config's optimizer.
    """
    beta1 = flags.read(beta1_names, as_float, default=_DEFAULT_BETA1, key="optimizer.betas")
    beta2 = flags.read(beta2_names, as_float, default=default_beta2, key="optimizer.betas")
    if beta1 is None or beta2 is None:
        return

    origin = beta1.origin
    if origin.kind != "stated" and beta2.origin.kind == "stated":
        origin = beta2.origin

    # Only a DeepSpeed config's optimizer derives betas before this.
    earlier = draft.values.get("optimizer.betas")
    if origin.kind == "stated" and earlier is not None and earlier.origin.kind == "derived":
        draft.note("upstream would take the betas of DeepSpeed's optimizer, and not these", origin.location)
        del draft.values["optimizer.betas"]
    draft.put("optimizer.betas", SourcedValue([beta1.value, beta2.value], origin))


def read_length(flags: Settings, *, step_names: Names, epoch_names: Names, default_epochs: int) -> None:
    """Read the run's length in updates, or in epochs if no flag gives the updates."""
    if flags.has(*to_tuple(step_names)):
        flags.copy_to_job(step_names, "train.steps", as_positive_int)
        flags.mark_no_effect(epoch_names, "the number of updates is given")
    else:
        flags.copy_to_job(epoch_names, "train.epochs", as_float, default=default_epochs)


def read_half_precision(flags: Settings, draft: JobDraft, *, default_reason: str = "") -> None:
    """Read `--bf16` and `--fp16`. With neither, the job is fp32."""
    for precision in ("bf16", "fp16"):
        enabled = flags.read_switch(precision, key="train.precision")
        if enabled:
            draft.put("train.precision", enabled.with_value(precision))
    draft.put_default("train.precision", "fp32", default_reason)


def put_full_recompute(draft: JobDraft, enabled: SourcedValue) -> None:
    """Set `memory.recompute` to "full" or "none", from a trainer's switch for gradient checkpointing."""
    recompute_mode = "full" if enabled else "none"
    draft.put("memory.recompute", enabled.with_value(recompute_mode))
