"""diffusion-pipe's TOML, and its dataset file."""

import math
from typing import Any

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, Known, derived, usual
from xbackend.dialects.settings import Settings, Table
from xbackend.dialects.side_files import open_side_file

_PRESETS = {"hidream": "hidream-i1", "flux": "flux.1-dev", "wan": "wan2.1-t2v-1.3b"}
_SPACING = ("min-ar", "max-ar", "num-ar-buckets")
_OPTIMIZERS = {"adamw8bitkahan": "adamw8bit_kahan", "stableadamw": "stableadamw_optimi"}
_TABLE = Table(
    direct={
        "output-dir": ("output.dir", values.path),
        "micro-batch-size-per-gpu": ("train.micro_batch_size", values.count, 1),
        "gradient-accumulation-steps": ("train.accumulation_steps", values.count, 1),
        "pipeline-stages": ("parallel.pp", values.count, 1),
        "partition-method": ("parallel.partition", values.lower, "parameters"),
        "gradient-clipping": ("optimizer.clip_grad_norm", values.number, 1.0),
        "warmup-steps": ("schedule.warmup_steps", values.whole, 0),
        "lr-scheduler": ("schedule.kind", values.lower, "constant"),
        "blocks-to-swap": ("memory.swap_blocks", values.whole),
        "save-every-n-epochs": ("export.every_epochs", values.number),
        "save-every-n-steps": ("export.every_steps", values.count),
        "save-dtype": ("export.dtype", values.precision),
        "checkpoint-every-n-epochs": ("checkpoint.every_epochs", values.number),
        "checkpoint-every-n-minutes": ("checkpoint.every_minutes", values.number),
        "caching-batch-size": ("prepare.batch_size", values.count),
        "steps-per-print": ("output.log_every_steps", values.count),
        "uncond-fraction": ("diffusion.caption_dropout", values.number),
        "model.dtype": ("train.precision", values.precision),
        "model.timestep-sample-method": ("diffusion.timesteps", values.lower),
        "model.sigmoid-scale": ("diffusion.sigmoid_scale", values.number),
        "model.shift": ("diffusion.shift", values.number),
        "model.flux-shift": ("diffusion.resolution_shift", values.switch),
        "model.llama3-4bit": ("memory.text_encoder_4bit", values.switch),
        "model.max-llama3-sequence-length": ("data.caption_tokens", values.count),
        "optimizer.lr": ("optimizer.lr", values.number),
        "optimizer.weight-decay": ("optimizer.weight_decay", values.number, 0.01),
    },
    no_effect={
        common.LOGGING: "monitoring.* logging-steps x-axis-examples",
        common.LOADING: "map-num-proc",
        common.KERNELS: "compile reentrant-activation-checkpointing",
        "an evaluation uses the training's batch and blocks": "eval-*batch* eval-gradient-* "
        "disable-block-swap-for-eval",
        "the adapter has the job's precision": "adapter.dtype",
    },
    unsupported={"a job has one micro-batch size": "image-micro-batch-size-per-gpu"},
    neutral={"model.guidance": "1.0 1"},
)
_DATASET = Table(
    no_effect={"the buckets are given another way": "*min-ar *max-ar *num-ar-buckets *ar-buckets *resolutions"}
)


def recognises(keys: Settings) -> bool:
    return keys.has("model.type", "micro-batch-size-per-gpu") and keys.has("dataset", "output-dir", "epochs")


def read(keys: Settings, draft: Draft) -> None:
    keys.apply(_TABLE.direct)
    draft.derive("parallel.engine", "deepspeed", "the trainer is DeepSpeed's")
    draft.derive("parallel.zero", 0, "upstream shards nothing")
    if keys.has("max-steps"):
        keys.apply({"epochs": ("train.max_epochs", values.number)})
    common.put_length(draft, keys, "max-steps", "epochs", 1)
    if (recompute := keys.take("activation-checkpointing", values.as_it_is, False)) is not None:
        common.put_recompute(draft, recompute)
    if warmup := draft.values.get("schedule.warmup_steps"):
        draft.derive("schedule.warmup_start", 1 / warmup.value, "1 / warmup_steps", warmup)
    if draft.get("schedule.kind") != "constant" and warmup:
        draft.say("note", "the decay ends with the run, where upstream's would end a warm-up later", warmup)
    if draft.get("schedule.kind") == "cosine":
        draft.put("schedule.min_lr", usual(1e-6))
    _model(keys, draft)
    _optimizer(keys, draft)
    if dataset := open_side_file(
        draft, keys.take("dataset", values.path, key="data.path"), "the data and its buckets are", "data.path"
    ):
        _dataset(dataset, draft)
    _evaluation(keys, draft)
    if draft.get("model.family") in ("hidream", "flux"):
        keys.drop("video-clip-mode", "the model takes images only")
    else:
        keys.apply({"video-clip-mode": ("data.clip_mode", values.lower)})
    if (exports := draft.get("train.epochs", 0) / (draft.get("export.every_epochs") or math.inf)) > 100:
        draft.say(
            "warning",
            f"the run writes {exports:.0f} exports, and none is deleted",
            draft.values["export.every_epochs"],
            "save less often",
        )
    keys.finish(_TABLE)


def _model(keys: Settings, draft: Draft) -> None:
    kind = keys.take("model.type", values.lower, key="model.family")
    if kind and kind.value in _PRESETS:
        draft.put("model.family", kind)
        keys.apply(
            {
                "model.diffusers-path model.ckpt-path": ("model.source", values.path),
                "model.transformer-path": ("model.components.transformer", values.path),
                "model.llama3-path": ("model.components.text_encoder_4", values.path),
            }
        )
        common.stand_in(draft, _PRESETS[kind.value], "model.type")
        if kind.value == "wan":
            draft.put("data.fps", usual(16))
    else:
        draft.unsettle(
            "model.family", f"model.type must be one of {', '.join(_PRESETS)}", kind.origin.place if kind else None
        )
        keys.drop("model.*", "the model cannot be trained")
    stored = keys.take("model.transformer-dtype", values.lower)
    if adapter := keys.take("adapter.type", values.lower):
        if adapter.value != "lora":
            draft.unsupported(adapter, "the one kind of adapter is LoRA")
        keys.apply({"adapter.rank": ("lora.rank", values.count), "adapter.dropout": ("lora.dropout", values.number)})
        keys.apply({"adapter.init-from-existing": ("lora.adapter", values.path)})
        draft.derive("lora.alpha", draft.get("lora.rank"), "upstream makes it the rank", draft.values.get("lora.rank"))
        draft.put("export.format", usual("diffusers" if draft.get("model.family") == "flux" else "comfyui"))
    if stored and stored.value.startswith("float8"):
        draft.put("memory.frozen_dtype", stored.instead("float8"))
    elif stored and stored.value not in ("bfloat16", "float16", "float32"):
        draft.unsupported(stored, "frozen weights are stored in float8, or in the job's precision")


def _optimizer(keys: Settings, draft: Draft) -> None:
    name = keys.take("optimizer.type", values.lower, key="optimizer.name")
    draft.put("optimizer.name", name and name.but(lambda text: _OPTIMIZERS.get(text, text)))
    is_optimi, is_adamw = (word in draft.get("optimizer.name", "") for word in ("optimi", "adamw"))
    betas, eps = ([0.9, 0.99], 1e-6) if is_optimi else ([0.9, 0.999], 1e-8) if is_adamw else (None, None)
    keys.apply(
        {
            "optimizer.betas": ("optimizer.betas", values.numbers, betas),
            "optimizer.eps": ("optimizer.eps", values.number, eps),
        }
    )
    for key in keys.left("optimizer.*"):
        keys.apply({key: (f"optimizer.options.{key.rpartition('.')[2].replace('-', '_')}", values.as_it_is)})
    if draft.get("train.precision") == "bf16":
        draft.derive("train.master_weights", False, "upstream updates the weights in their own type")


def _dataset(keys: Settings, draft: Draft) -> None:
    """A job has one set of buckets, so all directories must come to the same."""
    directories = [name.removesuffix("path") for name in keys.left("directory.*.path")]

    def shared(name: str, kind: values.Kind, default: Any = None) -> Known | None:
        found = keys.take(f"directory.0.{name} {name}", kind, default)
        others = [keys.take(f"{directory}{name} {name}", kind, default) for directory in directories]
        keys.take(name, kind)
        if len({repr(None if other is None else other.value) for other in others}) > 1:
            place = next((other.origin.place for other in others if other is not None and other.origin.place), None)
            message = f"the directories differ in {name.replace('-', '_')}, and a job has one for all"
            draft.unsettle(name.replace("-", "_"), message, place)
        return found

    paths = []
    for name in keys.left("directory.*.path"):
        folder = keys.take(name, values.path, key="data.path")
        repeats = keys.take(f"{name[:-4]}num-repeats num-repeats", values.count, 1)
        paths += [folder.but(lambda text, n=repeats.value: {"path": text, "repeats": n})] if folder and repeats else []  # type: ignore[misc]
    keys.take("num-repeats", values.count)
    draft.put("data.path", Known([known.value for known in paths], paths[0].origin) if paths else None)
    draft.put("data.caption_prefix", shared("caption-prefix", values.text))
    frames = shared("frame-buckets", lambda value: list(map(int, values.numbers(value))), [1])
    if exact := shared("size-buckets", lambda value: _rows(value, 3)):
        draft.put("data.sizes", exact.but(lambda rows: list(dict.fromkeys(f"{w:.0f}x{h:.0f}" for w, h, _ in rows))))
        frames = exact.but(lambda rows: sorted({int(row[2]) for row in rows}))
    else:
        sides = shared("resolutions", lambda value: [round(math.sqrt(w * h)) for w, h in _rows(value, 2)])
        draft.put("data.resolutions", sides)
        if sides and draft.get("model.family") == "hidream" and max(sides.value) < 1024:
            draft.say("warning", "HiDream is known to degrade when it is trained below 1024 pixels", sides)
        if shared("enable-ar-bucket", values.switch, False):
            ratios = shared("ar-buckets", _ratios) or _spaced(*(shared(name, values.number) for name in _SPACING))
            draft.put("data.aspect_ratios", ratios)
            if ratios is None:
                draft.unsettle("data.aspect_ratios", "enable_ar_bucket is on, but no ratios are given", None)
    common.put_frames(draft, frames)
    draft.say(
        "note", "no bucket is cut down to a multiple of the global batch, as upstream's are: its last batch is filled"
    )
    keys.finish(_DATASET)


def _rows(value: values.Value, width: int) -> list[list[float]]:
    """A number stands for a row of itself."""
    items = value.content if isinstance(value.content, list) else [None]
    rows = [
        values.numbers(values.Value("", item if isinstance(item, list) else [item] * width, value.place))
        for item in items
    ]
    if not rows or any(len(row) != width or not 0 < min(row) <= max(row) < 1e5 for row in rows):
        raise ValueError(f"a list of positive numbers, or of lists of {width}")
    return rows


def _ratios(value: values.Value) -> list[float]:
    """Each is a number, or a width and a height."""
    rows = _rows(value, 2)
    return [w / h if isinstance(item, list) else w for item, (w, h) in zip(value.content, rows, strict=True)]


def _spaced(low: Known | None = None, high: Known | None = None, count: Known | None = None) -> Known | None:
    if not (low and high and count) or min(low.value, high.value, count.value) < 0:
        return None
    steps = int(min(count.value, 100))
    ratios = [round(low.value * (high.value / low.value) ** (i / max(steps - 1, 1)), 3) for i in range(steps)]
    return derived(ratios, "from min_ar to max_ar, in equal steps of their logarithm", count)


def _evaluation(keys: Settings, draft: Draft) -> None:
    if not keys.has("eval-datasets.0.config") and not draft.given.keys & {"eval.path", "data.split"}:
        if asked := keys.take("eval-every-n-epochs eval-every-n-steps eval-before-first-step", values.as_it_is):
            draft.say(
                "warning",
                "evaluation never runs: there are no eval_datasets",
                asked,
                "add them, or --set eval.path=FOLDER",
            )
        keys.drop("eval-every-* eval-before-first-step", "there are no eval_datasets")
        return
    named = keys.take("eval-datasets.0.config", values.path, key="eval.path")
    if dataset := open_side_file(draft, named, "the validation data is", "eval.path"):
        dataset.apply({"directory.0.path": ("eval.path", values.path)})
    keys.drop(
        "eval-datasets.*", "only the first directory of the first of them is evaluated, in the training's buckets"
    )
    keys.apply(
        {
            "eval-every-n-epochs": ("eval.every_epochs", values.number),
            "eval-every-n-steps": ("eval.every_steps", values.count),
            "eval-before-first-step": ("eval.at_start", values.switch, True),
        }
    )
    draft.put("eval.noise_levels", usual([tenths / 10 for tenths in range(1, 10)]))
