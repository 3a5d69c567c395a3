"""The schema of the job file's `[train]`, `[dpo]`, `[optimizer]`, `[ema]`, `[schedule]` and `[lora]` tables.

The message of a validator's ValueError is printed after the name of its table or key, so it begins with a verb.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from xbackend.files.documents import DocumentTable
from xbackend.spec.table import (
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Proportion,
    ProportionBelowOne,
    Table,
    setting,
)

#: Other trainers' names for our optimizers, in lower case.
_OPTIMIZER_ALIASES = {"adamw_kahan": "adamw_optimi", "adamw8bitkahan": "adamw8bit_kahan", "adamw_8bit": "adamw8bit"}


class Train(Table):
    """The `[train]` table."""

    objective: NonEmptyStr | None = setting(
        None,
        'The task says what is learned from the data: [`"pretraining"`](language-models.md), [`"chat"`](chat.md), '
        '[`"dpo"`](preferences.md), [`"denoising"`](diffusion.md) or a plug-in\'s.',
        if_absent="denoising for a diffusion model, and otherwise from the rows",
    )
    steps: PositiveInt | None = setting(None, "The run makes this many updates.", if_absent="100")
    epochs: PositiveFloat | None = setting(
        None,
        "The run makes this many passes over the data, in place of `steps`. A fraction is allowed, and is rounded up "
        "to whole updates.",
    )
    max_epochs: PositiveFloat | None = setting(
        None, "The run ends after this many epochs, if they come before its last update."
    )
    max_minutes: PositiveFloat | None = setting(
        None,
        "The run [stops and saves](faults.md#stopping) at the end of the first update after this time from the "
        "command's start.",
    )
    micro_batch_size: PositiveInt = setting(1, "A forward pass takes this many samples.")
    global_batch_size: PositiveInt | None = setting(
        None,
        "An update takes this many samples. If the job states it, the training does not change with the number of "
        "devices.",
        if_absent="one micro-batch per replica, or [on a resume](resuming.md#what-a-run-keeps) the run's",
    )
    accumulation_steps: PositiveInt | None = setting(
        None, "Each replica runs this many micro-batches per update, in place of a `global_batch_size`."
    )
    precision: Literal["fp32", "bf16", "fp16"] = setting(
        "fp32", 'The model computes in `"fp32"`, `"bf16"` or `"fp16"`.'
    )
    master_weights: bool | None = setting(
        None,
        "A run in bf16 keeps [fp32 master weights](optimizers-and-memory.md#optimizers).",
        if_absent="true, except for Kahan optimizers",
    )
    fp32_gradients: bool = setting(
        True,
        "Gradients are added up and reduced in fp32. With false, the megatron engine keeps bf16 gradients in bf16, "
        "which saves 2 bytes a weight and rounds each micro-batch's sum.",
    )
    loss_scale: Annotated[float, Field(ge=1)] = setting(
        65536.0, "A run in fp16 starts with this loss scale. An overflow halves the scale."
    )
    loss_scale_window: PositiveInt = setting(
        1000, "The loss scale doubles after this many updates without an overflow."
    )
    skip_nonfinite: NonNegativeInt = setting(
        0,
        "This many updates in a row may be [skipped for not being finite](faults.md#updates-that-are-not-finite) "
        "before the run ends.",
    )
    seed: NonNegativeInt = setting(
        42, "The seed decides the random weights, the data's order, the noise and the dropout."
    )

    @model_validator(mode="after")
    def _reject_steps_with_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("gives both steps and epochs. Keep one")
        return self


class Dpo(Table):
    """The `[dpo]` table."""

    beta: PositiveFloat = setting(
        0.1, "A reward is this times a log-probability ratio. A higher value keeps the model nearer to its reference."
    )
    sft_weight: NonNegativeFloat = setting(
        0.0, "Each pair's loss also has this times the mean cross-entropy of its chosen answer's tokens."
    )


class Moe(Table):
    """The `[moe]` table."""

    balance_weight: NonNegativeFloat | None = setting(
        None,
        "The [balancing loss](experts.md#the-balancing-loss) is added to the loss with this factor.",
        if_absent="the config's coefficient up to 0.05, or 0",
    )
    bias_update_rate: NonNegativeFloat = setting(
        0.0,
        "After each update, [the routers' biases](experts.md#bias-balancing) move this far towards an even load. "
        "DeepSeek-V3 used 0.001.",
    )


class Optimizer(Table):
    """The `[optimizer]` table."""

    name: NonEmptyStr = setting(
        "adamw", "The run uses the [optimizer](optimizers-and-memory.md#optimizers) of this name."
    )
    lr: NonNegativeFloat = setting(1e-4, "The learning rate peaks at this value.")
    betas: Annotated[list[ProportionBelowOne], Field(min_length=2, max_length=4)] | None = setting(
        None,
        "The optimizer's moments decay at these rates.",
        if_absent="`[0.9, 0.95]` for an AdamW, or else the optimizer's own",
    )
    eps: PositiveFloat | None = setting(
        None,
        "The optimizer adds this number to its denominator.",
        if_absent="1e-8 for an AdamW, or else the optimizer's own",
    )
    weight_decay: NonNegativeFloat = setting(0.1, "The optimizer decays the weights by this factor.")
    decay_1d: bool = setting(False, "With true, biases and norms are decayed too.")
    separate_embeddings: bool = setting(
        True,
        "Muon and its kin update embeddings, the head and other matrices outside the blocks by [AdamW's "
        "rule](optimizers-and-memory.md#embeddings-under-muon). With false, all matrices are treated alike.",
    )
    clip_grad_norm: NonNegativeFloat = setting(
        1.0, "The gradient is scaled down to at most this norm. 0 turns clipping off."
    )
    options: DocumentTable = setting({}, "The optimizer's class gets these further arguments.")

    @field_validator("name")
    @classmethod
    def _normalize_name(cls, name: str) -> str:
        return _OPTIMIZER_ALIASES.get(name.lower(), name.lower())


class Ema(Table):
    """The `[ema]` table."""

    decay: ProportionBelowOne = setting(0.999, "Each update keeps this share of the average.")
    start_step: NonNegativeInt = setting(
        0, "The average is a copy of the weights up to and including the update after this one."
    )
    warmup: bool = setting(
        True, "The decay starts lower and rises to `decay`. With false, it is `decay` as soon as averaging begins."
    )


class Schedule(Table):
    """The `[schedule]` table."""

    kind: Literal["constant", "linear", "cosine"] = setting(
        "constant",
        'After the warm-up, the learning rate is `"constant"`, or decays along a `"linear"` or a `"cosine"` curve.',
    )
    warmup_steps: NonNegativeInt | NonNegativeFloat | None = setting(
        None,
        "The warm-up lasts this many updates. A fraction counts updates too. The first update's rate is 0, as in "
        "Megatron and transformers.",
        if_absent="0",
    )
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = setting(
        None, "The warm-up lasts this share of the run, in place of `warmup_steps`."
    )
    round_warmup: bool = setting(
        True,
        "The length from `warmup_ratio` is rounded up to whole updates, as transformers does and Megatron does not.",
    )
    warmup_start: Proportion = setting(0.0, "The warm-up starts from this share of the peak rate.")
    warmup_kind: Literal["linear", "log"] = setting(
        "linear", 'The warm-up is `"linear"`, or is `"log"` as DeepSpeed\'s is.'
    )
    offset: Annotated[int, Field(ge=-1, le=1)] = setting(
        0,
        "With 1, each update takes the next one's rate, as in Paddle. With -1 it takes the previous one's, as in "
        "DeepSpeed.",
    )
    decay_steps: PositiveInt | None = setting(None, "The decay ends at this update.", if_absent="the run's length")
    decay_epochs: PositiveFloat | None = setting(
        None, "The decay lasts this many epochs from the end of the warm-up, in place of `decay_steps`."
    )
    min_lr: NonNegativeFloat = setting(0.0, "The decay ends at this learning rate.")

    @model_validator(mode="after")
    def _reject_two_warmup_lengths(self) -> Self:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("gives both warmup_steps and warmup_ratio. Keep one")
        return self

    @model_validator(mode="after")
    def _reject_two_decay_lengths(self) -> Self:
        if self.decay_steps and self.decay_epochs:
            raise ValueError("gives both decay_steps and decay_epochs. Keep one")
        return self


class Lora(Table):
    """The `[lora]` table. A key that is None takes the value of `adapter` if that is set, or else its default."""

    rank: PositiveInt | None = setting(
        None, "Each adapted layer gets two matrices of this rank.", if_absent="16, or the continued adapter's"
    )
    alpha: PositiveFloat | None = setting(
        None, "The adapter's output is multiplied by `alpha / rank`.", if_absent="the rank, or the continued adapter's"
    )
    rslora: bool | None = setting(
        None,
        "With true, the adapter's output is multiplied by `alpha / sqrt(rank)` instead.",
        if_absent="false, or the continued adapter's",
    )
    dropout: ProportionBelowOne = setting(0.0, "Each element of the adapter's input is dropped with this chance.")
    targets: Annotated[list[NonEmptyStr], Field(min_length=1)] | None = setting(
        None,
        'The layers whose names end like these are adapted, such as `["q_proj", "layers.0.mlp.*"]`. '
        '`"all-linear"` is every linear layer but the head.',
        if_absent="every linear layer of the blocks, or [the family's](diffusion.md#objectives)",
    )
    train_modules: list[NonEmptyStr] = setting(
        [],
        "The modules whose names end like these [train in full](lora.md#training-modules-in-full) beside the LoRA, "
        'such as `["embedding", "head", "*norm"]`.',
    )
    adapter: NonEmptyStr | None = setting(
        None, "Training goes on from this adapter, which is a folder, a file or a hub name."
    )

    @field_validator("targets", "train_modules", mode="before")
    @classmethod
    def _split_patterns(cls, value: object) -> object:
        """Split a comma-separated string, so that `"q_proj, v_proj"` means `["q_proj", "v_proj"]`."""
        if isinstance(value, str):
            return [word.strip() for word in value.split(",")]
        return value
