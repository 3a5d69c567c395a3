"""Tiny pipelines that stock diffusers saved, with files to train them on."""

import json
from pathlib import Path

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

SIDE, FRAMES = 48, 9
CAPTIONS = ("red", "green", "blue", "grey")
_VAE = {"block_out_channels": [4] * 4, "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": CHANNELS}


def _t5(name="T5"):
    sizes = {"vocab_size": 256, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    return getattr(transformers, f"{name}EncoderModel")(getattr(transformers, f"{name}Config")(**sizes, num_heads=2))


def _tokenizer():
    tokenizer = stock_byte_tokenizer()
    tokenizer.pad_token = "~"  # Not its end token, which HiDream's pipeline pads Llama with all the same.
    return tokenizer


def stock_pipeline(name, **changes):
    torch.manual_seed(0)
    parts = {"transformer": scattered(stock_transformer(name, **changes)), "scheduler": stock_scheduler(name)}
    if name == "wan":
        vae = diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1, **vae_scales(name))
        return diffusers.WanPipeline(tokenizer=_tokenizer(), text_encoder=_t5("UMT5"), vae=vae, **parts)
    if name not in IMAGE_MODELS:
        kind = diffusers.CogVideoXImageToVideoPipeline if "i2v" in name else diffusers.CogVideoXPipeline
        vae = diffusers.AutoencoderKLCogVideoX(**_VAE, **vae_scales(name))
        return kind(tokenizer=_tokenizer(), text_encoder=_t5(), vae=vae, **parts)
    stack = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    stack |= {"num_hidden_layers": 3, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    clips = [transformers.CLIPTextConfig(**stack, projection_dim=width) for width in (4, 8)]
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**stack))
    encoders = [*map(transformers.CLIPTextModelWithProjection, clips), _t5(), llama]
    if name != "hidream":
        encoders = [transformers.CLIPTextModel(clips[0]), _t5()]
    for suffix, encoder in zip(("", "_2", "_3", "_4"), encoders, strict=False):
        parts |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": _tokenizer()}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    blocks["sample_size"] = 1024  # Larger images are tiled.
    if name != "hidream":
        parts["tokenizer"].model_max_length = 77
        return diffusers.FluxPipeline(**parts, vae=diffusers.AutoencoderKL(**_VAE, **blocks, **vae_scales(name)))
    pipeline = diffusers.HiDreamImagePipeline(
        vae=diffusers.AutoencoderKL(**_VAE, **blocks, **vae_scales(name)), **parts
    )
    pipeline.tokenizer_4 = _tokenizer()
    return pipeline


def load_pipeline(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, prompt, image=None):
    """(frames, height, width, 3), from 0 to 255, as `LOOK` asks."""
    options = {"height": SIDE, "width": SIDE, "num_inference_steps": 3, "guidance_scale": 2.0, "output_type": "np"}
    options |= {"generator": torch.Generator().manual_seed(5), "max_sequence_length": WORDS, "negative_prompt": "bad"}
    if isinstance(pipeline, diffusers.HiDreamImagePipeline):
        pipeline.default_sample_size = SIDE // 8  # It scales every size to this area.
        return pipeline(prompt, **options).images * 255
    if isinstance(pipeline, diffusers.FluxPipeline):
        true_scale = 1.0 if pipeline.transformer.config.guidance_embeds else 2.0
        return pipeline(prompt, true_cfg_scale=true_scale, **options).images * 255
    first = {"image": Image.open(image)} if image else {}
    return pipeline(prompt=prompt, num_frames=FRAMES, **first, **options).frames[0] * 255


LOOK = {"steps": 3, "guidance_scale": 2.0, "seed": 5, "negative_prompt": "bad"}


def write_media_job(name, pipelines, **tables):
    """./job.toml, on four files in ./media that fall into two buckets, and ./first.png."""
    Path("media").mkdir(exist_ok=True)
    for number, caption in enumerate(CAPTIONS):
        coarse = np.random.default_rng(number).integers(256, size=(FRAMES, 3 - number // 3, 3, 3), dtype=np.uint8)
        frames = coarse.repeat(16, 1).repeat(16, 2)
        Path(f"media/{number}.txt").write_text(caption)
        if name in IMAGE_MODELS:
            Image.fromarray(frames[0]).save(f"media/{number}.png")
        else:
            write_video(f"media/{number}.mov", frames, codec="png", pixels="rgb24")
        if number == 0:
            Image.fromarray(frames[0]).save("first.png")
    job = {
        "model": {"source": str(pipelines(name))},
        "data": {"path": "media", "sizes": ["48x48", "48x32"], "cache": "cache", "caption_tokens": WORDS},
        "train": {"steps": 3, "global_batch_size": 2},
        "optimizer": dict(OPTIMIZER),
        "output": {"dir": "run", "tensorboard": False},
    }
    job["data"]["frames"] = 1 if name in IMAGE_MODELS else FRAMES
    job["data"]["fps"] = "source"
    for table, values in tables.items():
        job[table] = {key: value for key, value in (job.get(table, {}) | values).items() if value is not None}
    Path("job.toml").write_text(tomlkit.dumps(job))


def findings(xb, *settings):
    """Of `xb check` on ./job.toml: its status, each finding as a line, and the buckets."""
    result = xb("check", "job.toml", "--json", *(word for setting in settings for word in ("--set", setting)))
    report = json.loads(result.out)
    return result.status, [f"{f['severity']}: {f['message']}" for f in report["findings"]], report["buckets"]
