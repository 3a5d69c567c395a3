"""Open-Sora-Plan's trainer, and its fork for autoregressive pyramid flow."""

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, Known, usual
from xbackend.dialects.settings import Settings, Table
from xbackend.dialects.side_files import read_lines

_TABLE = Table(
    direct={
        **common.ACCELERATE_FLAGS,
        "learning-rate": ("optimizer.lr", values.number, 1e-4),
        "adam-weight-decay": ("optimizer.weight_decay", values.number, 0.01),
        "train-batch-size": ("train.micro_batch_size", values.count, 1),
        "seed": ("train.seed", values.whole),
        "cfg": ("diffusion.caption_dropout", values.number, 0.1),
        "train-fps": ("data.fps", values.number, 24),
        "checkpointing-steps": ("checkpoint.every_steps", values.count, 500),
        "sp-size": ("parallel.cp", values.count, 1),
    },
    no_effect={
        common.LOGGING: "report-to logging-dir log-* proj-name enable-tracker trained-data-global-step",
        common.LOADING: "dataloader-num-workers cache-dir dataset drop-short-ratio group-data "
        "enable-stable-fp32 use-decord",
        common.KERNELS: "attention-mode local-rank foreach-ema offload-ema compile",
        "a run resumes from its own newest checkpoint": "start-from-middle",
    },
    unsupported={
        "it is for a model or an objective that xbackend does not have": "sparse* skip-connection *mask* ae* "
        "text-encoder-name* interpolation-* use-rope prediction-type v1-5-scheduler rescale-* snr-gamma noise-offset "
        "rf-scheduler cogvideox-scheduler weighting-scheme max-hxw min-hxw hw-stride force-resolution "
        "use-image-num vae-* enable-tiling tile-* pretrained video-* image-data data-path",
    },
    neutral={
        "stages": "3",
        "task": "t2v",
        "frame-per-unit": "1",
        "train-sp-batch-size": "1",
        "lr-num-cycles": "1",
        "speed-factor": "1.0 1",
        "sample-rate": "1",
    },
)
_IGNORED_BY_PYRAMID = {
    "upstream ignores it for pyramid flow": "snr-gamma noise-offset reflow use-rope interpolation-scale-* "
    "weighting-scheme sample-rate speed-factor group-frame group-resolution use-image-num ae "
    "text-encoder-name bucket-name",
    "upstream ignores it for pyramid flow, and cuts captions at 128 tokens": "model-max-length",
    "upstream ignores it for pyramid flow, and tiles with an overlap of 1/4": "enable-tiling tile-overlap-factor",
    "every frame of a clip is trained and evaluated with its whole history": "max-unit-num max-history-len",
}


def recognises(flags: Settings, program: str) -> bool:
    return flags.has("ae", "ae-path", "diffusion-formula") or ("opensora" in program and flags.has("train-batch-size"))


def read(flags: Settings, draft: Draft, program: str) -> None:
    flags.apply(_TABLE.direct)
    draft.put("checkpoint.keep", usual(10))
    common.put_length(draft, flags, "max-train-steps", "num-train-epochs", 100)
    common.put_resume(draft, flags)
    common.put_optimizer(draft, flags)
    common.put_betas(draft, flags, "adam-beta{}", 0.999)
    common.put_schedule(draft, flags, "constant", 500)
    common.put_recompute(draft, flags.on("gradient-checkpointing"))
    formula = flags.take("diffusion-formula", values.text, "DDPM")
    if formula and formula.value == "AutoregressivePyramidFlow" and flags.peek("model-type") == "flux_arpf":
        flags.take("model-type", values.text)
        draft.put("model.family", formula.instead("pyramid_flow"))
        _pyramid(flags, draft)
    else:
        model = flags.take("model", values.text, key="") or formula
        reason = "of this trainer's models, only the flux_arpf one for AutoregressivePyramidFlow is supported"
        draft.unsettle("model.family", f"the model cannot be trained: {reason}", model.origin.place if model else None)
        flags.apply({"model-max-length": ("data.caption_tokens", values.count), "data": ("data.path", values.path)})
        draft.put("optimizer.decay_1d", usual(True))
    common.put_frames(draft, flags.take("num-frames", values.count, 65, "data.frames"))
    if side := flags.take("max-image-size", values.count, key="data.sizes"):
        common.put_size(draft, side, side)
    elif not flags.has("max-hxw"):
        usual_sides = (("max-width", 240), ("max-height", 320))
        common.put_size(draft, *(flags.take(name, values.count, side, "data.sizes") for name, side in usual_sides))
    if zero := flags.on("use-deepspeed"):
        draft.fallbacks["parallel.engine"] = zero.instead("deepspeed")
    factor = flags.take("train-sp-batch-size", values.count, 1) if draft.get("parallel.cp", 1) > 1 else None
    if factor and factor.value > 1:
        size = draft.values.pop("train.micro_batch_size", usual(1))
        draft.derive("train.micro_batch_size", size.value * factor.value, "times --train_sp_batch_size", size)
    if lora := flags.on("lora"):
        flags.apply({"rank": ("lora.rank", values.count, 128), "lora-alpha": ("lora.alpha", values.number, 128)})
    if flags.on("use-ema") and not lora:
        flags.apply(
            {"ema-decay": ("ema.decay", values.number, 0.999), "ema-start-step": ("ema.start_step", values.whole, 0)}
        )
    flags.drop("ema-* rank lora-alpha", "what it is for is turned off")
    flags.finish(_TABLE)


def _manifests(draft: Draft, data: Known) -> Known | None:
    """--data names CSV files, or one text file that lists them."""
    if " " in data.value:
        return data.but(str.split)
    if not data.value.endswith(".txt"):
        return data
    listed = read_lines(draft, data.value)
    if listed is None:
        draft.unsettle("data.path", f"{data.value} is not here, so its CSV files are unknown", data.origin.place)
    return data.instead(listed)


def _pyramid(flags: Settings, draft: Draft) -> None:
    flags.apply(
        {
            "model": ("model.source", values.path),
            "ae-path": ("model.components.vae", values.path),
            "pretrained": ("model.components.transformer", values.path),
            "valid-data": ("eval.path", values.path),
        }
    )
    common.stand_in(draft, [flags.peek("model")], "--model_type")
    if data := flags.take("data", values.path, key="data.path"):
        draft.put("data.path", _manifests(draft, data))
        draft.derive("data.folder", ".", "a manifest's paths start at the working folder")
    draft.put("data.folder_repeats", usual(False))
    draft.put("data.last_batch", usual("drop", "upstream drops each bucket's last partial global batch"))
    draft.put("prepare.vae_tiling", usual(True, "upstream always tiles"))
    draft.put("data.clean_captions", usual(True, "upstream lowers their case, and strips links, markup and Chinese"))
    draft.put("data.fps_mode", usual("stride", "upstream takes every n-th frame"))
    if "eval.path" in draft.values:
        flags.apply(
            {
                "evaluation-every": ("eval.every_steps", values.count, 1000),
                "max-num-evaluate-samples": ("eval.max_samples", values.count, 5),
            }
        )
        if levels := flags.take("evaluation-steps", values.count, 5):
            draft.put(
                "eval.noise_levels",
                levels.but(lambda n: [round((i + 0.5) / min(n, 100), 4) for i in range(min(n, 100))]),
            )
        draft.derive("eval.at_start", True, "upstream evaluates after its first update")
    flags.drop("evaluation-* max-num-evaluate-samples", "there is no --valid_data")
    for reason, names in _IGNORED_BY_PYRAMID.items():
        flags.drop(names, reason)
    batch = draft.values.get("train.micro_batch_size")
    draft.say(
        "note", "the frames, size and batch are those of the flags. Upstream takes them from a table in its code", batch
    )
    if batch and batch.value % 4:
        message = f"a batch of {batch.value} cannot hold upstream's 1:2:1 split of stages. Here they take turns"
        draft.say("note", message, batch)
    if draft.world and draft.world.value < 8:
        draft.say(
            "note", f"with {draft.world.value} process(es), upstream would train only some frames. Here all are trained"
        )
    if "768" in draft.get("output.dir", "") and flags.peek("max-height") not in ("", "768"):
        draft.say(
            "warning",
            f"the output folder is named for 768p, but --max_height is {flags.peek('max-height')}",
            draft.values["output.dir"],
        )
    if draft.get("train.precision") == "bf16":
        draft.say(
            "note",
            "the weights have fp32 masters, where upstream updates them in bf16",
            draft.values["train.precision"],
        )
