"""MindSpeed-MM's JSON files, which describe its model and its data."""

from xbackend.dialects import common, values
from xbackend.dialects.draft import Draft, usual
from xbackend.dialects.settings import Settings, Table
from xbackend.dialects.side_files import open_side_file

_BASIC, _VIDEO = "dataset-param.basic-parameters", "dataset-param.preprocess-parameters"
_LANGUAGE_FLAGS = "num-layers hidden-size num-attention-heads *vocab-size normalization swiglu qk-layernorm position-*"
_LANGUAGE_FLAGS += " untie-embeddings-and-output-weights"
_IMAGE = "ae.i2v-processor"
#: Switches of the model file that change the training, with the reason that each must be off.
_REFUSED = {
    "text-encoder.use-attention-mask": "CogVideoX's T5 attends to its padding",
    "text-encoder.load-in-8bit": "a text encoder has the job's precision",
    f"{_IMAGE}.noised-image-all-concat": "the image conditions the first latent frame alone",
    "diffusion.denoiser-config.quantize-c-noise": "timesteps are not quantized",
    "load-video-features": "MindSpeed-MM's encoded features cannot be read",
    "load-text-features": "MindSpeed-MM's encoded features cannot be read",
}
_MODEL = Table(
    direct={
        "text-encoder.ucg-rate": ("diffusion.caption_dropout", values.number),
        "ae.use-tiling": ("prepare.vae_tiling", values.switch, False),
    },
    no_effect={
        "the transformer, the VAE, the text encoder and the schedule are those of model.source": "predictor.* ae.* "
        "text-encoder.* diffusion.* task",
        "the data file gives the clips' shape": "frames resolution",
        "everything is encoded once, by all ranks": "enable-encoder-dp allow-internal-format",
    },
)
_DATA = Table(
    direct={
        f"{_BASIC}.data-path": ("data.path", values.path),
        f"{_BASIC}.data-folder": ("data.folder", values.path),
        f"{_VIDEO}.train-fps": ("data.fps", values.number, "source"),
        f"{_VIDEO}.skip-frame-num": ("data.skip_frames", values.whole),
        "dataset-param.tokenizer-config.model-max-length": ("data.caption_tokens", values.count),
    },
    no_effect={
        common.LOADING: f"dataloader-param.* {_BASIC}.data-storage-mode {_VIDEO}.*-reader-type "
        "dataset-param.dataset-type",
        "the tokenizer is that of model.source, and captions are taken as written": "dataset-param.tokenizer-config.* "
        f"dataset-param.*-text-* dataset-param.use-clean-caption dataset-param.support-chinese {_VIDEO}.cfg",
        "CogVideoX's processor applies no such pipeline": f"{_VIDEO}.train-pipeline.video*",
    },
    unsupported={
        "an image is cropped as a clip is": f"{_VIDEO}.train-pipeline.image*",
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
        hints = _name_of(model) if kind and kind.value == "satdit" else ""
    if "cogvideo" in hints.lower():
        draft.derive("model.family", "cogvideox", "the predictor" if model else f"the name of {hints}", named)
        draft.values.pop("data.seq_len", None)
        if "model.source" not in draft.values:
            draft.unsettle("model.source", "there is no --load, so the weights are unknown", None)
        names = [hints.replace("/", " "), "cogvideox-5b"]
        common.stand_in(draft, names, "the model file" if model else f"the name of {hints}")
        if "i2v" in hints.lower():
            common.put_image_scaling(draft)
    else:
        place = named.origin.place if named else None
        draft.unsettle("model.family", "of MindSpeed-MM's models, only CogVideoX is read", place)
    if model:
        _read_model(model, draft)
    if data := open_side_file(
        draft, flags.take("mm-data", values.path, key="data.path"), "the data and its shape are", "data.path"
    ):
        _read_data(data, draft)


def _name_of(model: Settings) -> str:
    """The published model that the file describes, as far as it tells."""
    words = ["cogvideox", model.peek("task")]
    if model.peek("predictor.patch-size").startswith("[2"):
        words.append("1.5")
    words.append("2b" if model.peek("predictor.num-heads") == "30" else "5b")
    return " ".join(words)


def _read_model(model: Settings, draft: Draft) -> None:
    model.apply(_MODEL.direct)
    for name, reason in _REFUSED.items():
        if switch := model.on(name):
            draft.unsupported(switch, reason)
    if weights := model.take("predictor.from-pretrained", values.text):
        draft.unsupported(weights, "the transformer's weights are those of model.source")
    if dropout := model.take("predictor.dropout", values.number):
        draft.put("model.config.dropout", dropout)
    if draft.get("diffusion.caption_dropout"):
        draft.derive("diffusion.dropped_caption", "zeros", "MindSpeed-MM zeroes the embedding")
    if model.has(f"{_IMAGE}.*"):
        model.apply({f"{_IMAGE}.noised-image-dropout": ("diffusion.image_dropout", values.number, 0.05)})
        is_noised = model.on(f"{_IMAGE}.noised-image-input", default=True)
        if not is_noised:
            draft.put("diffusion.image_noise_draws", is_noised.instead(0))
    shift = model.take("diffusion.sigma-sampler-config.discretization-config.shift-scale", values.number)
    draft.put("model.config.scheduler.snr_shift_scale", shift)
    if stratified := model.on("diffusion.sigma-sampler-config.uniform-sampling"):
        draft.say(
            "note", "timesteps are uniform on every rank, where upstream gives each rank a range of its own", stratified
        )
    model.finish(_MODEL)


def _read_data(data: Settings, draft: Draft) -> None:
    data.apply(_DATA.direct)
    processor = data.take(f"{_VIDEO}.video-processor-type", values.text)
    if processor and processor.value != "CogVideoXProcessor":
        draft.unsupported(processor, "clips are cut as CogVideoXProcessor cuts them")
    common.put_frames(draft, data.take(f"{_VIDEO}.num-frames", values.count, 16, "data.frames"))
    width = data.take(f"{_VIDEO}.max-width", values.count, 640, "data.sizes")
    height = data.take(f"{_VIDEO}.max-height", values.count, 480, "data.sizes")
    common.put_size(draft, width, height)
    draft.put("data.short_clips", usual("spread"))
    draft.put("data.folder_repeats", usual(False))
    sampler = data.take("dataloader-param.sampler-type", values.text)
    if sampler and sampler.value == "SequentialSampler":
        draft.derive("data.shuffle", False, "SequentialSampler keeps the file's order", sampler)
        data.drop("dataloader-param.shuffle", "SequentialSampler ignores it")
    else:
        data.apply({"dataloader-param.shuffle": ("data.shuffle", values.switch)})
    tokenizes = data.on("dataset-param.use-text-processer")
    cleans = data.on("dataset-param.enable-text-preprocessing", default=True)
    if tokenizes and cleans:
        message = "with enable_text_preprocessing, which is on by default, upstream rewrites captions and drops some"
        draft.unsettle("enable_text_preprocessing", message, cleans.origin.place)
    data.finish(_DATA)
