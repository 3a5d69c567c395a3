"""MindSpeed-MM's JSON files, which describe its model and its data."""

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, usual
from xbackend.dialects.settings import Settings, Table
from xbackend.dialects.side_files import open_side_file

_BASIC, _VIDEO = "dataset-param.basic-parameters", "dataset-param.preprocess-parameters"
_LANGUAGE_FLAGS = "num-layers hidden-size num-attention-heads *vocab-size normalization swiglu qk-layernorm position-*"
_LANGUAGE_FLAGS += " untie-embeddings-and-output-weights"
_MODEL = Table(
    direct={
        "text-encoder.ucg-rate": ("diffusion.caption_dropout", values.number),
        "ae.i2v-processor.noised-image-dropout": ("diffusion.image_dropout", values.number),
        "ae.use-tiling": ("prepare.vae_tiling", values.switch),
    },
    no_effect={
        "the transformer, the VAE, the text encoder and the schedule are those of model.source": "predictor.* ae.* "
        "text-encoder.* diffusion.* task",
        "the data file gives the clips' shape": "frames resolution",
        "everything is encoded once, by all ranks": "load-*-features enable-encoder-dp allow-internal-format",
    },
)
_DATA = Table(
    direct={
        f"{_BASIC}.data-path": ("data.path", values.path),
        f"{_BASIC}.data-folder": ("data.folder", values.path),
        f"{_VIDEO}.train-fps": ("data.fps", values.number),
        "dataset-param.tokenizer-config.model-max-length": ("data.caption_tokens", values.count),
    },
    no_effect={
        common.LOADING: f"dataloader-param.* {_BASIC}.data-storage-mode {_VIDEO}.video-*-type "
        "dataset-param.dataset-type",
        "the tokenizer is that of model.source, and captions are taken as written": "dataset-param.tokenizer-config.* "
        "dataset-param.use-text-processer dataset-param.enable-text-preprocessing",
        "a clip starts at its first frame": f"{_VIDEO}.skip-frame-num",
    },
)


def read_multimodal(flags: Settings, draft: Draft) -> None:
    draft.put("optimizer.decay_1d", usual(True))
    if draft.given.keys & {"data.split", "eval.path"}:
        flags.apply({"eval-interval": ("eval.every_steps", values.count)})
    elif evaluation := flags.take("eval-interval", values.whole):
        message = "evaluation never runs: MindSpeed-MM builds no validation data"
        draft.say("warning", message, evaluation, "--set data.split=[99,1]")
    flags.drop("eval-iters", "there is no validation data")
    flags.drop(_LANGUAGE_FLAGS, "the model is that of --mm-model")
    named = flags.take("mm-model", values.path, key="")
    model = open_side_file(draft, named, "the model and its caption dropout are")
    hints = named.value if named else ""
    if model:
        kind = model.take("predictor.model-id", values.lower)
        hints = f"cogvideox {model.peek('task')} {'1.5' * model.peek('predictor.patch-size').startswith('[2')}"
        hints = hints if kind and kind.value == "satdit" else ""
    if "cogvideo" in hints.lower():
        draft.derive("model.family", "cogvideox", "the predictor" if model else f"the name of {hints}", named)
        draft.values.pop("data.seq_len", None)
        if "model.source" not in draft.values:
            draft.unsettle("model.source", "there is no --load, so the weights are unknown", None)
        common.stand_in(draft, common.cogvideox_preset(hints), "the model file" if model else f"the name of {hints}")
    else:
        place = named.origin.place if named else None
        draft.unsettle("model.family", "of MindSpeed-MM's models, only CogVideoX is read", place)
    if model:
        model.apply(_MODEL.direct)
        if draft.get("diffusion.caption_dropout"):
            draft.derive("diffusion.dropped_caption", "zeros", "MindSpeed-MM zeroes the embedding")
        if stratified := model.on("diffusion.sigma-sampler-config.uniform-sampling"):
            draft.say(
                "note",
                "timesteps are uniform on every rank, where upstream gives each rank a range of its own",
                stratified,
            )
        model.finish(_MODEL)
    if data := open_side_file(
        draft, flags.take("mm-data", values.path, key="data.path"), "the data and its shape are", "data.path"
    ):
        data.apply(_DATA.direct)
        common.put_frames(draft, data.take(f"{_VIDEO}.num-frames", values.count, key="data.frames"))
        common.put_size(
            draft, *(data.take(f"{_VIDEO}.max-{side}", values.count, key="data.sizes") for side in ("width", "height"))
        )
        draft.put("data.short_clips", usual("pad"))
        data.finish(_DATA)
