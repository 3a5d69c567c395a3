"""Builds tiny pipelines with stock diffusers, generates with them, and writes jobs and files to train them on."""

import json
from pathlib import Path
from typing import NamedTuple

import diffusers
import numpy as np
import tomlkit
import torch
import transformers
from PIL import Image

from tests.data.media.files import write_video
from tests.diffusion.stock import CHANNELS, IMAGE_MODELS, WORDS, stock_scheduler, stock_transformer, vae_scales
from tests.jobs import OPTIMIZER
from tests.reference import scattered
from xbackend.data.tokenizer import stock_byte_tokenizer

#: The size and the length of training clips and of generated samples.
SIDE = 48
FRAMES = 9
CAPTIONS = ("red", "green", "blue", "grey")
#: The keys of `[sample]` that ask for what `generate` asks of a stock pipeline.
SAMPLE_SETTINGS = {"steps": 3, "guidance_scale": 2.0, "seed": 5, "negative_prompt": "bad"}

_VAE_SIZES = {"block_out_channels": [4] * 4, "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": CHANNELS}
_T5_SIZES = {"vocab_size": 256, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
_CLIP_AND_LLAMA_SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}


def stock_pipeline(name, **changes):
    """Return a pipeline with random weights for a name in TRANSFORMERS. `changes` go to the transformer's config."""
    torch.manual_seed(0)
    parts = {"transformer": scattered(stock_transformer(name, **changes)), "scheduler": stock_scheduler(name)}

    if name == "wan":
        vae = diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1, **vae_scales(name))
        encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5_SIZES))
        return diffusers.WanPipeline(tokenizer=_tokenizer(), text_encoder=encoder, vae=vae, **parts)
    if name == "hidream":
        return _hidream_pipeline(parts)
    if name in IMAGE_MODELS:
        return _flux_pipeline(name, parts)

    pipeline_class = diffusers.CogVideoXImageToVideoPipeline if "i2v" in name else diffusers.CogVideoXPipeline
    vae = diffusers.AutoencoderKLCogVideoX(**_VAE_SIZES, **vae_scales(name))
    return pipeline_class(tokenizer=_tokenizer(), text_encoder=_t5(), vae=vae, **parts)


def _flux_pipeline(name, parts):
    clip_tokenizer = _tokenizer()
    clip_tokenizer.model_max_length = 77
    return diffusers.FluxPipeline(
        text_encoder=transformers.CLIPTextModel(_clip_config(projection_dim=4)),
        text_encoder_2=_t5(),
        tokenizer=clip_tokenizer,
        tokenizer_2=_tokenizer(),
        vae=_image_vae(name),
        **parts,
    )


def _hidream_pipeline(parts):
    pipeline = diffusers.HiDreamImagePipeline(
        text_encoder_4=transformers.LlamaForCausalLM(transformers.LlamaConfig(**_CLIP_AND_LLAMA_SIZES)),
        text_encoder=transformers.CLIPTextModelWithProjection(_clip_config(projection_dim=4)),
        text_encoder_2=transformers.CLIPTextModelWithProjection(_clip_config(projection_dim=8)),
        text_encoder_3=_t5(),
        tokenizer=_tokenizer(),
        tokenizer_2=_tokenizer(),
        tokenizer_3=_tokenizer(),
        tokenizer_4=_tokenizer(),
        vae=_image_vae("hidream"),
        **parts,
    )
    # The pipeline has changed this tokenizer's padding token, and the saved one is to keep its own.
    pipeline.tokenizer_4 = _tokenizer()
    return pipeline


def _t5():
    return transformers.T5EncoderModel(transformers.T5Config(**_T5_SIZES))


def _clip_config(projection_dim):
    return transformers.CLIPTextConfig(**_CLIP_AND_LLAMA_SIZES, projection_dim=projection_dim)


def _tokenizer():
    tokenizer = stock_byte_tokenizer()
    tokenizer.pad_token = "~"  # Not the end token, which HiDream's pipeline substitutes for Llama.
    return tokenizer


def _image_vae(name):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        sample_size=1024,  # Larger images are tiled.
        **_VAE_SIZES,
        **vae_scales(name),
    )


def load_pipeline(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, prompt, image=None, width=SIDE, height=SIDE):
    """Return what a stock pipeline makes with SAMPLE_SETTINGS, as (frames, height, width, 3) from 0 to 255."""
    options = {
        "prompt": prompt,
        "negative_prompt": SAMPLE_SETTINGS["negative_prompt"],
        "num_inference_steps": SAMPLE_SETTINGS["steps"],
        "guidance_scale": SAMPLE_SETTINGS["guidance_scale"],
        "generator": torch.Generator().manual_seed(SAMPLE_SETTINGS["seed"]),
        "width": width,
        "height": height,
        "max_sequence_length": WORDS,
        "output_type": "np",
    }
    if isinstance(pipeline, diffusers.HiDreamImagePipeline):
        pipeline.default_sample_size = SIDE // 8  # The pipeline scales every size to this area.
        return pipeline(**options).images * 255

    if isinstance(pipeline, diffusers.FluxPipeline):
        # A distilled model takes the scale as an input. Another is guided by the negative prompt.
        is_distilled = pipeline.transformer.config.guidance_embeds
        true_scale = 1.0 if is_distilled else SAMPLE_SETTINGS["guidance_scale"]
        return pipeline(true_cfg_scale=true_scale, **options).images * 255

    if image:
        options["image"] = Image.open(image)
    return pipeline(num_frames=FRAMES, **options).frames[0] * 255


def write_media_job(name, pipelines, **tables):
    """Write ./job.toml for the model in `pipelines(name)`, four files in ./media in two buckets, and ./first.png.

    Each of `tables` is merged into the job's table of that name. A value of None removes its key.
    """
    is_image_model = name in IMAGE_MODELS
    _write_training_files(is_image_model)

    job = {
        "model": {"source": str(pipelines(name))},
        "data": {
            "path": "media",
            "sizes": ["48x48", "48x32"],
            "cache": "cache",
            "caption_tokens": WORDS,
            "frames": 1 if is_image_model else FRAMES,
            "fps": "source",
        },
        "train": {"steps": 3, "global_batch_size": 2},
        "optimizer": dict(OPTIMIZER),
        "output": {"dir": "run", "tensorboard": False},
    }
    for table, changes in tables.items():
        merged = job.get(table, {}) | changes
        job[table] = {key: value for key, value in merged.items() if value is not None}
    Path("job.toml").write_text(tomlkit.dumps(job))


def _write_training_files(is_image_model):
    """Write a picture or a lossless video of random squares for each caption. The last is not as high as the rest."""
    Path("media").mkdir(exist_ok=True)
    for number, caption in enumerate(CAPTIONS):
        rows = 2 if caption == CAPTIONS[-1] else 3
        squares = np.random.default_rng(number).integers(256, size=(FRAMES, rows, 3, 3), dtype=np.uint8)
        frames = squares.repeat(16, axis=1).repeat(16, axis=2)

        Path(f"media/{number}.txt").write_text(caption)
        if is_image_model:
            Image.fromarray(frames[0]).save(f"media/{number}.png")
        else:
            write_video(f"media/{number}.mov", frames, codec="png", pixels="rgb24")
        if number == 0:
            Image.fromarray(frames[0]).save("first.png")


class CheckResult(NamedTuple):
    status: int
    #: A line for each finding, which begins with its severity.
    findings: str
    buckets: list[dict]


def run_check(xb, *settings):
    """Run `xb check` on ./job.toml, with each of `settings` after a `--set`."""
    options = [f"--set={setting}" for setting in settings]
    result = xb("check", "job.toml", "--json", *options)

    report = json.loads(result.out)
    lines = [f"{finding['severity']}: {finding['message']}" for finding in report["findings"]]
    return CheckResult(result.status, "\n".join(lines), report["buckets"])
