"""Import MindSpeed-MM's two JSON files, `--mm-model` and `--mm-data`. Only its CogVideoX can be trained.

`megatron.py` calls `read_multimodal`. The files' keys are read like flags, by dotted and hyphenated name.
"""

from dataclasses import dataclass

from xbackend.dialects import common, diffusion_models
from xbackend.dialects.draft import JobDraft, SourcedValue
from xbackend.dialects.settings import FlagMapping, Settings, UnmappedFlags
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import as_bool, as_float, as_int, as_lowercase, as_path, as_positive_int, as_text

# Abbreviations for the nested tables from which several keys are read.
_PATHS = "dataset-param.basic-parameters"
_VIDEO = "dataset-param.preprocess-parameters"
_IMAGE = "ae.i2v-processor"
_SAMPLER = "diffusion.sigma-sampler-config"

#: MindSpeed-MM's name for CogVideoX's transformer.
_COGVIDEOX_PREDICTOR = "satdit"
_COGVIDEOX_2B_HEADS = 30

#: Megatron requires these flags even where the model file describes the model.
_LANGUAGE_MODEL_FLAGS = (
    "num-layers",
    "hidden-size",
    "num-attention-heads",
    "*vocab-size",
    "normalization",
    "swiglu",
    "qk-layernorm",
    "position-*",
    "untie-embeddings-and-output-weights",
)
#: The model file's switches that change the training, each with the reason that it must be off.
_UNSUPPORTED_SWITCHES = {
    "text-encoder.use-attention-mask": "CogVideoX's T5 attends to its padding",
    "text-encoder.load-in-8bit": "a text encoder has the job's precision",
    f"{_IMAGE}.noised-image-all-concat": "the image conditions the first latent frame alone",
    "diffusion.denoiser-config.quantize-c-noise": "timesteps are not quantized",
    "load-video-features": "MindSpeed-MM's encoded features cannot be read",
    "load-text-features": "MindSpeed-MM's encoded features cannot be read",
}
_MODEL_UNMAPPED = UnmappedFlags(
    no_effect={
        "the transformer, the VAE, the text encoder and the schedule are those of model.source": (
            "predictor.*",
            "ae.*",
            "text-encoder.*",
            "diffusion.*",
            "task",
        ),
        "the data file gives the clips' shape": ("frames", "resolution"),
        "everything is encoded once, by all ranks": ("enable-encoder-dp", "allow-internal-format"),
    },
)
_DATA_MAPPED = (
    FlagMapping(f"{_PATHS}.data-path", "data.path", as_path),
    FlagMapping(f"{_PATHS}.data-folder", "data.folder", as_path),
    FlagMapping(f"{_VIDEO}.train-fps", "data.fps", as_float, default="source"),
    FlagMapping(f"{_VIDEO}.skip-frame-num", "data.skip_frames", as_int),
    FlagMapping("dataset-param.tokenizer-config.model-max-length", "data.caption_tokens", as_positive_int),
)
_DATA_UNMAPPED = UnmappedFlags(
    no_effect={
        common.LOADING_REASON: (
            "dataloader-param.*",
            f"{_PATHS}.data-storage-mode",
            f"{_VIDEO}.*-reader-type",
            "dataset-param.dataset-type",
        ),
        "the tokenizer is that of model.source, and captions are taken as written": (
            "dataset-param.tokenizer-config.*",
            "dataset-param.*-text-*",
            "dataset-param.use-clean-caption",
            "dataset-param.support-chinese",
            f"{_VIDEO}.cfg",
        ),
        "CogVideoX's processor does not apply these transforms": f"{_VIDEO}.train-pipeline.video*",
    },
    unsupported={"images are cropped in the same way as clips": f"{_VIDEO}.train-pipeline.image*"},
)


@dataclass(frozen=True)
class _Variant:
    """One of the published CogVideoX models."""

    #: Words that select xbackend's preset of the model, such as "cogvideox i2v 1.5 5b".
    preset_hint: str
    is_image_to_video: bool
    #: What the variant was identified from, which the user is shown.
    evidence: str


def read_multimodal(flags: Settings, draft: JobDraft) -> None:
    """Read the model and the data of a Megatron launch that has `--mm-model` and `--mm-data`."""
    draft.put_default("optimizer.decay_1d", True)
    _read_evaluation(flags, draft)
    flags.mark_no_effect(_LANGUAGE_MODEL_FLAGS, "the model is that of --mm-model")

    model_name = flags.read("mm-model", as_path, optional=True)
    model = open_side_file(draft, model_name, if_missing="the model and its caption dropout are unknown")
    _put_family(draft, model_name, model)
    if model:
        _read_model_file(model, draft)

    data_name = flags.read("mm-data", as_path, key="data.path")
    data = open_side_file(draft, data_name, if_missing="the data and its shape are unknown", key="data.path")
    if data:
        _read_data_file(data, draft)


def _read_evaluation(flags: Settings, draft: JobDraft) -> None:
    """Keep `--eval-interval` only if the user supplies validation data, of which MindSpeed-MM has none."""
    if draft.is_set_by_user("data.split", "eval.path"):
        flags.copy_to_job("eval-interval", "eval.every_steps", as_positive_int)
    else:
        interval = flags.read("eval-interval", as_int)
        if interval:
            message = "evaluation never runs: MindSpeed-MM builds no validation data"
            draft.warn(message, interval.location, fix="--set data.split=[99,1]")
    flags.mark_no_effect("eval-iters", "there is no validation data")


def _put_family(draft: JobDraft, file_name: SourcedValue | None, model: Settings | None) -> None:
    """Set `model.family` if the model is a CogVideoX, and add an error otherwise.

    `model` is the content of the `--mm-model` file. If that file cannot be read, its name is the only evidence.
    """
    if model:
        variant = _identify_variant_from_config(model)
    elif file_name:
        variant = _identify_variant_from_name(file_name.value)
    else:
        variant = None

    if variant is None:
        location = file_name.location if file_name else None
        draft.add_error("model.family", "of MindSpeed-MM's models, only CogVideoX is read", location)
        return

    draft.put_derived("model.family", "cogvideox", variant.evidence, source=file_name)
    draft.values.pop("data.seq_len", None)  # Megatron requires --seq-length, but a video model does not use it.
    if "model.source" not in draft.values:
        draft.add_error("model.source", "there is no --load, so the weights are unknown")

    hints = [variant.preset_hint.replace("/", " "), "cogvideox-5b"]
    diffusion_models.put_preset_for_missing_weights(draft, hints, hint_source=variant.evidence)
    if variant.is_image_to_video:
        diffusion_models.put_cogvideox_image_scaling(draft)


def _identify_variant_from_config(model: Settings) -> _Variant | None:
    """Return the CogVideoX variant that the model file describes, or None if it describes another model."""
    predictor = model.read("predictor.model-id", as_lowercase)
    if not predictor or predictor.value != _COGVIDEOX_PREDICTOR:
        return None

    task = model.peek_text("task")
    words = ["cogvideox", task]
    # Only CogVideoX 1.5 has patches of two frames, as in `"patch_size": [2, 2, 2]`.
    if model.peek_text("predictor.patch-size").startswith("[2"):
        words.append("1.5")
    is_2b = model.peek_text("predictor.num-heads") == str(_COGVIDEOX_2B_HEADS)
    words.append("2b" if is_2b else "5b")
    return _Variant(preset_hint=" ".join(words), is_image_to_video="i2v" in task.lower(), evidence="the model file")


def _identify_variant_from_name(path: str) -> _Variant | None:
    """Return the variant that a path such as `cogvideox/i2v_1.5/model.json` names, or None for another model."""
    if "cogvideo" not in path.lower():
        return None
    return _Variant(preset_hint=path, is_image_to_video="i2v" in path.lower(), evidence=f"the name of {path}")


def _read_model_file(model: Settings, draft: JobDraft) -> None:
    """Read the training's settings from the model file. The model's sizes come from its weights instead."""
    model.copy_to_job("text-encoder.ucg-rate", "diffusion.caption_dropout", as_float)
    model.copy_to_job("ae.use-tiling", "prepare.vae_tiling", as_bool, default=False)

    for name, reason in _UNSUPPORTED_SWITCHES.items():
        switch = model.read_switch(name)
        if switch:
            draft.add_unsupported_error(switch, reason)
    weights = model.read("predictor.from-pretrained", as_text)
    if weights:
        draft.add_unsupported_error(weights, "the transformer's weights are those of model.source")

    dropout = model.read("predictor.dropout", as_float)
    if dropout:
        draft.put("model.config.dropout", dropout)
    if draft.get("diffusion.caption_dropout"):
        draft.put_derived("diffusion.dropped_caption", "zeros", "MindSpeed-MM zeroes the embedding")

    if model.has(f"{_IMAGE}.*"):
        _read_image_conditioning(model, draft)
    _read_noise_sampler(model, draft)
    model.report_unread(_MODEL_UNMAPPED)


def _read_image_conditioning(model: Settings, draft: JobDraft) -> None:
    """Read the dropout and the noise of an image-to-video model's conditioning image."""
    model.copy_to_job(f"{_IMAGE}.noised-image-dropout", "diffusion.image_dropout", as_float, default=0.05)
    adds_noise = model.read_switch(f"{_IMAGE}.noised-image-input", default=True)
    if not adds_noise:
        draft.put("diffusion.image_noise_draws", adds_noise.with_value(0))


def _read_noise_sampler(model: Settings, draft: JobDraft) -> None:
    shift = model.read(f"{_SAMPLER}.discretization-config.shift-scale", as_float)
    draft.put("model.config.scheduler.snr_shift_scale", shift)

    stratified = model.read_switch(f"{_SAMPLER}.uniform-sampling")
    if stratified:
        message = "timesteps are uniform on every rank, where upstream gives each rank a range of its own"
        draft.note(message, stratified.location)


def _read_data_file(data: Settings, draft: JobDraft) -> None:
    """Read the data file's paths, clips and order. A job that would rewrite its captions is stopped."""
    data.copy_all_to_job(_DATA_MAPPED)
    _read_clips(data, draft)
    _read_order(data, draft)

    tokenizes = data.read_switch("dataset-param.use-text-processer")
    cleans_captions = data.read_switch("dataset-param.enable-text-preprocessing", default=True)
    if tokenizes and cleans_captions:
        message = "with enable_text_preprocessing, which is on by default, upstream rewrites captions and drops some"
        draft.add_error("enable_text_preprocessing", message, cleans_captions.location)
    data.report_unread(_DATA_UNMAPPED)


def _read_clips(data: Settings, draft: JobDraft) -> None:
    """Read the clips' frame count and size, and set the keys that reproduce how MindSpeed-MM cuts clips."""
    processor = data.read(f"{_VIDEO}.video-processor-type", as_text)
    if processor and processor.value != "CogVideoXProcessor":
        draft.add_unsupported_error(processor, "clips are cut as CogVideoXProcessor cuts them")

    frames = data.read(f"{_VIDEO}.num-frames", as_positive_int, default=16, key="data.frames")
    diffusion_models.put_frames(draft, frames)
    width = data.read(f"{_VIDEO}.max-width", as_positive_int, default=640, key="data.sizes")
    height = data.read(f"{_VIDEO}.max-height", as_positive_int, default=480, key="data.sizes")
    diffusion_models.put_size(draft, width, height)

    draft.put_default("data.short_clips", "spread")
    draft.put_default("data.folder_repeats", False)


def _read_order(data: Settings, draft: JobDraft) -> None:
    """Set `data.shuffle`. A SequentialSampler overrides the file's own `shuffle` key."""
    sampler = data.read("dataloader-param.sampler-type", as_text)
    if sampler and sampler.value == "SequentialSampler":
        draft.put_derived("data.shuffle", False, "SequentialSampler keeps the file's order", source=sampler)
        data.mark_no_effect("dataloader-param.shuffle", "SequentialSampler ignores it")
    else:
        data.copy_to_job("dataloader-param.shuffle", "data.shuffle", as_bool)
