"""The schema of the job file's `[checkpoint]`, `[export]` and `[output]` tables, as one pydantic model per table."""

from typing import Literal

from xbackend.spec.table import NonEmptyStr, NonNegativeFloat, PositiveFloat, PositiveInt, Table, setting


class Checkpoint(Table):
    """The `[checkpoint]` table."""

    every_steps: PositiveInt | None = setting(None, "A checkpoint is written after every so many updates.")
    every_epochs: PositiveFloat | None = setting(
        None, "A checkpoint is written after every so many epochs. A fraction is allowed."
    )
    every_minutes: NonNegativeFloat | None = setting(
        None,
        "A checkpoint is written this long after the last one. The three intervals combine. Without this key, a "
        "[default timer](checkpoints.md#saving) saves every 30 minutes and keeps at most two checkpoints. 0 turns "
        "that timer off.",
    )
    keep: PositiveInt | None = setting(
        None,
        "Of the checkpoints that the job asks for, only this many of the newest are kept. [A finished run's last "
        "stays, as does the last before the data changed](checkpoints.md#which-checkpoints-stay). Without this key, a "
        "stop's checkpoint is retired as the default timer's is.",
        if_absent="all",
    )
    background: bool = setting(True, "A checkpoint is [written while training goes on](checkpoints.md#saving).")
    resume: bool = setting(
        True,
        "A run goes on from its newest checkpoint. With false, it [starts "
        "again](checkpoints.md#starting-again-in-the-same-folder) and moves the earlier run to `earlier/N`.",
    )
    start_from: NonEmptyStr | None = setting(
        None, "While the run has no checkpoint of its own, it goes on from this other run's folder or checkpoint."
    )


class Export(Table):
    """The `[export]` table."""

    every_steps: PositiveInt | None = setting(None, "The model is also exported after every so many updates.")
    every_epochs: PositiveFloat | None = setting(
        None, "The model is also exported after every so many epochs. A fraction is allowed."
    )
    dtype: Literal["fp32", "bf16", "fp16"] | None = setting(
        None, 'The exported weights are in `"fp32"`, `"bf16"` or `"fp16"`.', if_absent="the run's precision"
    )
    format: Literal["diffusers", "comfyui"] | None = setting(
        None, 'A diffusion LoRA is written for `"diffusers"` or for `"comfyui"`.', if_absent='`"diffusers"`'
    )
    ema: bool = setting(False, "With true, the export has the weights' average in place of the live weights.")


class Output(Table):
    """The `[output]` table."""

    dir: NonEmptyStr | None = setting(
        None, "The run writes into [this folder](commands.md#a-runs-folder).", if_absent="`runs/NAME`"
    )
    log_every_steps: PositiveInt = setting(
        1, "A log gets a line after every so many updates. `metrics.jsonl` gets every update."
    )
    tensorboard: bool = setting(True, "The run writes [TensorBoard's logs](reports.md#trackers).")
    wandb: bool = setting(False, "With true, the run logs to [Weights & Biases](reports.md#trackers).")
    visualdl: bool = setting(False, "With true, the run writes [VisualDL's logs](reports.md#trackers).")
