"""CogVideo's finetune trainer, and its older one in the style of diffusers' examples."""

import re
from dataclasses import replace
from pathlib import Path

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, Known, usual
from xbackend.dialects.settings import Direct, Settings, Table
from xbackend.dialects.side_files import read_lines

_TABLE = Table(
    direct={
        **common.ACCELERATE_FLAGS,
        "model-path pretrained-model-name-or-path": ("model.source", values.path),
        "weight-decay adam-weight-decay": ("optimizer.weight_decay", values.number, 1e-4),
        "gen-fps": ("sample.fps", values.number),
        "guidance-scale": ("sample.guidance_scale", values.number),
    },
    no_effect={
        common.LOGGING: "report-to logging-dir tracker-name",
        common.LOADING: "low-vram vae-mini-batch num-workers dataloader-num-workers pin-memory cache-dir",
        "the model's own config tells": "model-name model-type revision variant",
        "nothing is uploaded": "push-to-hub hub-*",
        "what it is for is turned off": "validation-* num-validation-videos use-dynamic-cfg "
        "rank lora-alpha target-modules",
    },
    neutral={
        "lr-num-cycles": "1",
        "lr-power": "1.0 1",
        "skip-frames-start": "0",
        "skip-frames-end": "0",
        "video-repeat": "1",
    },
)
_NEW: Direct = {
    "batch-size train-batch-size": ("train.micro_batch_size", values.count, 1),
    "checkpointing-limit": ("checkpoint.keep", values.count, 10),
    "learning-rate": ("optimizer.lr", values.number, 2e-5),
    "seed": ("train.seed", values.whole, 42),
    "checkpointing-steps": ("checkpoint.every_steps", values.count, 200),
    "enable-tiling": ("prepare.vae_tiling", values.switch, True),
    "enable-slicing": ("prepare.vae_slicing", values.switch, True),
}
_OLD: Direct = {
    "train-batch-size batch-size": ("train.micro_batch_size", values.count, 4),
    "skip-frames-start": ("data.skip_frames", values.whole),
    "learning-rate": ("optimizer.lr", values.number, 1e-4),
    "seed": ("train.seed", values.whole),
    "checkpointing-steps": ("checkpoint.every_steps", values.count, 500),
    "enable-tiling": ("prepare.vae_tiling", values.switch, False),
    "enable-slicing": ("prepare.vae_slicing", values.switch, False),
    "fps": ("sample.fps", values.number),
    "id-token": ("data.caption_prefix", values.text),
}


def recognises(flags: Settings, program: str) -> bool:
    named = program + flags.peek("pretrained-model-name-or-path") + flags.peek("model-path")
    return (
        flags.has("train-resolution")
        or flags.has("video-column")
        or ("cogvideo" in named.lower() and flags.has("*batch-size"))
    )


def read(flags: Settings, draft: Draft, program: str) -> None:
    is_old = flags.has("pretrained-model-name-or-path", "instance-data-root", "max-num-frames")
    named_by = ("model-name", "model-type", "model-path", "pretrained-model-name-or-path")
    hints = " ".join((program.replace("image_to_video", "i2v"), *map(flags.peek, named_by)))
    draft.derive("model.family", "cogvideox", "the trainer is CogVideo's")
    flags.apply({**_TABLE.direct, **(_OLD if is_old else _NEW)})
    # The older trainer, and a --model_name without 1.5, are for the first version.
    otherwise = "cogvideox-5b" if is_old or flags.has("model-name") else ""
    common.stand_in(draft, [hints.replace("/", " "), otherwise], "the flags")
    takes_image = flags.peek("model-type") == "i2v" if flags.has("model-type") else "i2v" in hints.lower()
    if takes_image:
        common.put_image_scaling(draft)
    dropout = 0.05 if takes_image and is_old else None
    flags.apply({"noised-image-dropout": ("diffusion.image_dropout", values.number, dropout)})
    common.put_length(draft, flags, "train-steps max-train-steps", "train-epochs num-train-epochs", 1 if is_old else 10)
    common.put_optimizer(draft, flags, "adam" if is_old else "adamw")
    common.put_betas(draft, flags, "beta{} adam-beta{}", 0.95)
    common.put_schedule(draft, flags, *(("constant", 500) if is_old else ("constant_with_warmup", 100)))
    common.put_recompute(draft, recomputes := flags.on("gradient-checkpointing", not is_old))
    if not is_old and not recomputes:
        draft.say("note", "upstream reads any word here as true, and would recompute", recomputes)
    draft.put("optimizer.decay_1d", usual(True))
    kind = flags.take("training-type", values.lower, "lora" if "lora" in program or flags.has("rank") else "sft")
    if kind and kind.value not in ("lora", "sft"):
        draft.unsupported(kind, "the kinds are lora and sft")
    if kind and (kind.value == "lora" or (kind.value != "sft" and flags.has("rank"))):
        flags.apply({"rank": ("lora.rank", values.count, 128), "target-modules": ("lora.targets", values.words)})
        flags.apply({"lora-alpha": ("lora.alpha", values.number, 128 if is_old else 64)})
    common.put_resume(draft, flags)
    _data(flags, draft, is_old, crops="image_to_video" in program)
    _validation(flags, draft)
    flags.finish(_TABLE)


def _data(flags: Settings, draft: Draft, is_old: bool, crops: bool) -> None:
    """`crops` says that the trainer's own --video_reshape_mode is center."""
    root = flags.take("data-root instance-data-root", values.path, key="data.path")
    columns = {"video-column": "data.path", "caption-column": "data.captions", "image-column": "data.images"}
    for flag, key in columns.items():
        draft.put(key, common.joined(root, flags.take(flag, values.path, key=key)))
    if root is None and (problem := draft.unsettled.get("data.path")):
        # A folder is read through lists of the usual names only.
        lists = [flags.peek(flag) for flag in columns]
        if lists[0] == "videos.txt" and lists[1] in ("prompt.txt", "prompts.txt") and not lists[2]:
            draft.unsettled["data.path"] = replace(
                problem, fix="--set flags.data-root=FOLDER, or --set data.path=FOLDER"
            )
        else:
            draft.unsettled["data.path"] = replace(problem, fix="--set flags.data-root=FOLDER")
            if lists[1]:
                draft.unsettle("data.captions", f"{lists[1]} is under an unknown folder", problem.place, problem.fix)
    mode = flags.take("video-reshape-mode", values.lower, "center" if crops else None)
    if mode and mode.value != "center" and (crops or mode.value == "random"):
        draft.unsupported(mode, "a clip is cropped in the middle, or stretched")
    draft.put("data.fit", mode.instead("crop" if mode.value == "center" else "stretch") if mode else usual("stretch"))
    draft.put("data.clip_mode", usual("spread"))
    draft.put("data.fps", usual("source", "upstream takes no account of a video's rate"))
    draft.put("data.folder_repeats", usual(False))
    draft.put("data.last_batch", usual("fill", "upstream ends an epoch with an update on the samples that are left"))
    shortens = is_old and not flags.has("frame-buckets", "height-buckets")
    draft.put("data.short_clips", usual("shorten" if shortens else "pad"))
    if flags.has("frame-buckets", "height-buckets"):
        frames, heights, widths = (
            flags.take(f"{name}-buckets", lambda value: list(map(int, values.numbers(value))), key=f"data.{key}")
            for name, key in (("frame", "frames"), ("height", "sizes"), ("width", "sizes"))
        )
        common.put_frames(draft, frames)
        flags.drop("max-num-frames", "the buckets are given")
        if heights and widths:
            draft.put("data.sizes", widths.instead([f"{w}x{h}" for h in heights.value[:50] for w in widths.value[:50]]))
    elif is_old:
        common.put_frames(draft, flags.take("max-num-frames", values.count, 49, "data.frames"))
        common.put_size(
            draft, *(flags.take(n, values.count, d, "data.sizes") for n, d in (("width", 720), ("height", 480)))
        )
    elif shape := flags.take("train-resolution", _resolution, key="data.sizes"):
        common.put_frames(draft, shape.but(lambda sides: sides[0]))
        draft.put("data.sizes", shape.but(lambda sides: [f"{sides[2]}x{sides[1]}"]))


def _resolution(value: values.Value) -> list[int]:
    if not re.fullmatch(r"([1-9][0-9]{0,4}x){2}[1-9][0-9]{0,4}", text := values.text(value)):
        raise ValueError("FRAMESxHEIGHTxWIDTH")
    return list(map(int, text.split("x")))


def _validation(flags: Settings, draft: Draft) -> None:
    """Upstream's is sampling. It has no validation loss."""
    if prompts := flags.take("validation-prompt", values.text, key=""):
        separator = (flags.take("validation-prompt-separator", values.text) or usual(":::")).value
        draft.put("sample.prompts", prompts.but(lambda text: text.split(separator)))
        if images := flags.take("validation-images", values.path, key="sample.images"):
            draft.put("sample.images", images.but(lambda text: text.split(separator)))
        flags.apply({"validation-epochs": ("sample.every_epochs", values.number, 50)})
    elif flags.on("do-validation"):
        folder = flags.take("validation-dir", values.path, key="sample.prompts")
        for flag, key in (("validation-prompts", "sample.prompts"), ("validation-images", "sample.images")):
            draft.put(key, _lines(draft, common.joined(folder, flags.take(flag, values.path, key=key)), key))
        if "sample.prompts" not in draft.values and "sample.prompts" not in draft.given.keys:
            flags.drop("validation-steps", "the prompts are unknown")
            return
        flags.apply({"validation-steps": ("sample.every_steps", values.count)})
        if draft.get("sample.every_steps", 0) % draft.get("checkpoint.every_steps", 1):
            message = "upstream refuses an interval that is no multiple of --checkpointing_steps. Here it may be any"
            draft.say("note", message, draft.values["sample.every_steps"])


def _lines(draft: Draft, named: Known | None, key: str) -> Known | None:
    if named is None:
        return None
    lines = read_lines(draft, named.value)
    if lines is None:
        draft.unsettle(key, f"{named.value} is not here, so {key} is unknown", named.origin.place)
        return None
    return named.but(lambda name: [str(Path(name).parent / line) for line in lines] if "images" in key else lines)
