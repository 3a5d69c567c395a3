"""Stock diffusers pipelines with random weights, small enough to learn a few clips on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import transformers

from xbackend.data.tokenizer import stock_byte_tokenizer

SIDE, FRAMES, CAPTION_TOKENS = 48, 9, 8
_CHANNELS, _TEXT = 4, 32
_VAE = {"block_out_channels": [8, 16, 16, 32], "layers_per_block": 1, "norm_num_groups": 2}
_VAE |= {"latent_channels": _CHANNELS}
_stock: Any = diffusers
_text: Any = transformers


def _tokenizer() -> Any:
    tokenizer = stock_byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _t5() -> Any:
    return _text.T5EncoderModel(_text.T5Config(vocab_size=256, d_model=_TEXT, d_ff=_TEXT, num_layers=1, num_heads=1))


def _cogvideox(from_image: bool) -> Any:
    """Version 1.5."""
    transformer = _stock.CogVideoXTransformer3DModel(
        num_layers=3,
        num_attention_heads=3,
        attention_head_dim=32,
        in_channels=_CHANNELS * (1 + from_image),
        out_channels=_CHANNELS,
        time_embed_dim=64,
        ofs_embed_dim=64 if from_image else None,
        text_embed_dim=_TEXT,
        max_text_seq_length=CAPTION_TOKENS,
        sample_height=SIDE // 8,
        sample_width=SIDE // 8,
        sample_frames=FRAMES,
        patch_size_t=2,
        use_rotary_positional_embeddings=True,
    )
    published = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "snr_shift_scale": 1.0}
    return (_stock.CogVideoXImageToVideoPipeline if from_image else _stock.CogVideoXPipeline)(
        tokenizer=_tokenizer(),
        text_encoder=_t5(),
        vae=_stock.AutoencoderKLCogVideoX(**_VAE, invert_scale_latents=True),
        transformer=transformer,
        scheduler=_stock.CogVideoXDDIMScheduler(**published, clip_sample=False, timestep_spacing="trailing"),
    )


def _hidream() -> Any:
    transformer = _stock.HiDreamImageTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        axes_dims_rope=[8, 12, 12],
        patch_size=2,
        in_channels=_CHANNELS,
        max_resolution=[SIDE // 8] * 2,
        caption_channels=[_TEXT] * 2,
        text_emb_dim=2 * _TEXT,
        llama_layers=[0] * 3,
    )
    stack = {"vocab_size": 256, "hidden_size": _TEXT, "intermediate_size": _TEXT, "num_attention_heads": 1}
    stack |= {"num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    clips = [_text.CLIPTextModelWithProjection(_text.CLIPTextConfig(**stack, projection_dim=_TEXT)) for _ in range(2)]
    encoders, parts = [*clips, _t5(), _text.LlamaForCausalLM(_text.LlamaConfig(**stack))], {}
    for suffix, encoder in zip(("", "_2", "_3", "_4"), encoders, strict=True):
        parts |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": _tokenizer()}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = _stock.AutoencoderKL(**_VAE, **blocks, sample_size=1024, shift_factor=0.0)
    return _stock.HiDreamImagePipeline(_stock.FlowMatchEulerDiscreteScheduler(), vae, transformer=transformer, **parts)


PIPELINES: dict[str, Callable[[], Any]] = {
    "cogvideox": functools.partial(_cogvideox, from_image=False),
    "cogvideox-i2v": functools.partial(_cogvideox, from_image=True),
    "hidream": _hidream,
}
