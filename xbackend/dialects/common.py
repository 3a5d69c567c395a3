"""What several dialects read alike."""

import os
from collections.abc import Sequence

from xbackend.dialects import values
from xbackend.dialects.draft import Draft, Known, derived, usual
from xbackend.dialects.settings import Direct, Settings
from xbackend.job.presets import preset_for
from xbackend.spec.diffusion import DiffusionRules, DiffusionSpec
from xbackend.spec.registry import family_spec

LOGGING = "metrics go to the run's folder and TensorBoard, or with output.wandb or output.visualdl there too"
LOADING = "samples are read ahead by a thread, from a cache"
KERNELS = "it only chooses a kernel, or how communication overlaps"
#: The flags that the trainers derived from diffusers' examples share.
ACCELERATE_FLAGS: Direct = {
    "output-dir": ("output.dir", values.path),
    "gradient-accumulation-steps": ("train.accumulation_steps", values.count, 1),
    "mixed-precision": ("train.precision", values.precision, "fp32"),
    "max-grad-norm": ("optimizer.clip_grad_norm", values.number, 1.0),
    "adam-epsilon epsilon": ("optimizer.eps", values.number, 1e-8),
    "checkpoints-total-limit checkpointing-limit": ("checkpoint.keep", values.count),
    "allow-tf32": ("backend.tf32", values.switch),
    "nccl-timeout": ("backend.timeout_seconds", values.count),
}
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}


def rules_of(family: str) -> DiffusionRules:
    spec = family_spec(family)
    rules = spec.sizes(spec.merge(next(iter(spec.presets.values())), {})).diffusion
    assert rules
    return rules


def put_frames(draft: Draft, frames: Known | None) -> None:
    """One count or several. Each becomes the next lower that the VAE takes."""
    if frames is None:
        return
    asked = frames.value if isinstance(frames.value, list) else [frames.value]
    valid = [valid_frames(draft, frames, count) for count in asked]
    draft.put("data.frames", Known(valid, frames.origin) if valid == asked else derived(valid, "the VAE's", frames))


def valid_frames(draft: Draft, stated: Known, count: int) -> int:
    """`count`, or with a warning the next lower that the VAE takes."""
    family = draft.get("model.family")
    step = (rules_of(family).frame_step if family else None) or 1
    lower = count - (count - 1) % step
    if lower != count:
        message = f"{stated.origin.cause} has {count} frames, but the VAE takes {step}n + 1: using {lower}"
        draft.say("warning", message, stated, f"write {lower} or {lower + step}")
    return lower


def put_size(draft: Draft, width: Known | None, height: Known | None) -> None:
    if width and height:
        draft.put("data.sizes", width.but(lambda side: [f"{side}x{height.value}"]))


def put_betas(draft: Draft, flags: Settings, names: str, second: float) -> None:
    """`names` has `{}` for the number."""
    betas = [flags.take(names.format(n, n), values.number, d, "optimizer.betas") for n, d in ((1, 0.9), (2, second))]
    if betas[0] is not None and betas[1] is not None:
        origin = next(
            (beta.origin for beta in betas if beta is not None and beta.origin.kind == "stated"), betas[0].origin
        )
        if origin.kind == "stated" and draft.values.get("optimizer.betas", usual(0)).origin.kind == "derived":
            draft.say("note", "upstream would take the betas of DeepSpeed's optimizer, and not these", origin.place)
            del draft.values["optimizer.betas"]
        draft.put("optimizer.betas", Known([betas[0].value, betas[1].value], origin))


def put_length(draft: Draft, flags: Settings, steps: str, epochs: str, default: int) -> None:
    if flags.has(*steps.split()):
        flags.apply({steps: ("train.steps", values.count)})
        flags.drop(epochs, "the number of updates is given")
    else:
        flags.apply({epochs: ("train.epochs", values.number, default)})


def put_schedule(draft: Draft, flags: Settings, default: str, warmup: int) -> None:
    """diffusers' schedules, unless a DeepSpeed file has given one."""
    if "schedule.offset" in draft.values:
        flags.drop("lr-scheduler", "the DeepSpeed file has a schedule")
        if (stated := flags.take("lr-warmup-steps", values.whole, key="schedule.warmup_steps")) is not None:
            draft.say("note", "upstream would lose this warm-up on its way to DeepSpeed, and take 2 updates", stated)
        draft.put(
            "schedule.warmup_steps",
            derived(2, "DeepSpeed's least") if stated is None else stated.but(lambda w: max(w, 2)),
        )
        if "train.epochs" in draft.values and draft.get("schedule.kind") == "linear":
            draft.say(
                "note", "the rate decays over the run. Upstream counts its length once per device, and so decays less"
            )
        return
    if (kind := flags.take("lr-scheduler", values.lower, default, "schedule.kind")) is None:
        return
    if kind.value == "cosine_with_restarts" and flags.peek("lr-num-cycles") in ("", "1"):
        kind = kind.instead("cosine")
    if kind.value not in _SCHEDULES:
        draft.unsupported(kind, "the schedules are constant, linear and cosine")
    draft.put("schedule.kind", kind.but(_SCHEDULES.get))
    if kind.value == "constant":
        flags.drop("lr-warmup-steps", "diffusers' constant schedule has no warm-up")
    else:
        flags.apply({"lr-warmup-steps": ("schedule.warmup_steps", values.whole, warmup)})


def put_optimizer(draft: Draft, flags: Settings, default: str = "adamw") -> None:
    name = flags.take("optimizer", values.lower, default, "optimizer.name")
    in_8bit = flags.on("use-8bit-adam")
    if name and name.value == "adam":
        name = _plain_adam(draft, name, in_8bit=bool(in_8bit))
    if in_8bit:
        draft.put("optimizer.name", in_8bit.instead("adamw8bit"))
    elif name:
        draft.put("optimizer.name", name)
    if (scaled := flags.on("scale-lr")) and (rate := draft.values.pop("optimizer.lr", None)) is not None:
        if draft.world:
            samples = (
                draft.world.value * draft.get("train.micro_batch_size", 1) * draft.get("train.accumulation_steps", 1)
            )
            draft.derive("optimizer.lr", rate.value * samples, "--scale_lr: times the global batch", rate)
        else:
            draft.unsettle(
                "optimizer.lr", "--scale_lr multiplies by the devices, which are unknown", scaled.origin.place
            )


def _plain_adam(draft: Draft, name: Known, in_8bit: bool) -> Known:
    """Adam adds its weight decay to the gradient. AdamW, the one optimizer that can be sharded, decouples it."""
    if "optimizer.betas" in draft.values or not draft.get("optimizer.weight_decay"):
        # A DeepSpeed file's optimizer has replaced it, or there is no decay to differ in.
        return name.instead("adamw")
    zero = draft.values.get("parallel.zero") or draft.fallbacks.get("parallel.zero")
    if not (in_8bit or zero or draft.get("parallel.cp", 1) > 1):
        return name
    message = "using AdamW, whose weight decay is decoupled, where upstream's Adam adds it to the gradient"
    draft.say("warning", message, name, "--set optimizer.name=adam --set parallel.zero=0")
    return name.instead("adamw")


def put_half_precision(draft: Draft, flags: Settings, otherwise: Known) -> None:
    """From `--bf16` and `--fp16`."""
    for name in ("bf16", "fp16"):
        if known := flags.on(name, key="train.precision"):
            draft.put("train.precision", known.instead(name))
    draft.put("train.precision", otherwise)


def put_resume(draft: Draft, flags: Settings) -> None:
    named = flags.take("resume-from-checkpoint", values.text, key="")
    if named and named.value == "latest":
        draft.say("note", "as upstream does, the run goes on from whatever its output folder holds already", named)
    elif named and os.path.isdir(draft.root / named.value):
        draft.unsupported(named, "another trainer's checkpoint cannot be read. Give its weights as model.source")
    elif named:
        draft.say("note", f"{named.value} is not here. The run resumes from its own newest checkpoint", named)


def put_recompute(draft: Draft, enabled: Known) -> None:
    draft.put("memory.recompute", enabled.but(lambda on: "full" if on else "none"))


def joined(folder: Known | None, name: Known | None) -> Known | None:
    return name.but(lambda text: os.path.join(folder.value, text)) if folder and name else None


def stand_in(draft: Draft, names: Sequence[str], how: str) -> None:
    """While `model.source` is unsettled, the preset that `names` point to lets the job be checked and rehearsed."""
    if "model.source" not in draft.unsettled:
        return
    spec = family_spec(draft.get("model.family"))
    assert isinstance(spec, DiffusionSpec)
    preset = preset_for(spec, names)
    if preset is None:
        draft.say("note", f"no preset of {spec.name} describes the model, so none stands in for model.source")
        return
    draft.values["model.source"] = derived(preset, f"a stand-in, from {how}")
    draft.say("note", f"until model.source is given, checks and rehearsals take the preset {preset}, from {how}")


def put_image_scaling(draft: Draft) -> None:
    """CogVideoX's trainers multiply an image's latents by the VAE's factor. The stock pipeline of 1.5 divides."""
    draft.put("model.config.vae.invert_scale_latents", usual(False, "upstream scales the image's latents as a clip's"))
