"""Published folder layouts with random weights, small enough to learn a few clips on a CPU."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import transformers

from xbackend.data.tokenizer import stock_byte_tokenizer
from xbackend.spec.registry import load_object

SIDE, FRAMES, CAPTION_TOKENS = 48, 9, 10
_CHANNELS, _TEXT = 4, 32
_VAE = {"block_out_channels": [8, 16, 16, 32], "layers_per_block": 1, "norm_num_groups": 2}
_VAE |= {"latent_channels": _CHANNELS}
_STACK = {"vocab_size": 256, "hidden_size": _TEXT, "intermediate_size": _TEXT, "num_attention_heads": 1}
_STACK |= {"num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_stock: Any = diffusers
_text: Any = transformers


def _tokenizer() -> Any:
    tokenizer = stock_byte_tokenizer()
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.eos_token, 77
    return tokenizer


def _t5(kind: str = "T5") -> Any:
    config = getattr(_text, f"{kind}Config")(vocab_size=256, d_model=_TEXT, d_ff=_TEXT, num_layers=1, num_heads=1)
    return getattr(_text, f"{kind}EncoderModel")(config)


def _numbered(*encoders: Any) -> dict[str, Any]:
    """With their tokenizers."""
    parts: dict[str, Any] = {}
    for suffix, encoder in zip(("", "_2", "_3", "_4"), encoders, strict=False):
        parts |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": _tokenizer()}
    return parts


def _image_vae() -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return _stock.AutoencoderKL(**_VAE, **blocks, sample_size=1024, shift_factor=0.0)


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
    clips = [_text.CLIPTextModelWithProjection(_text.CLIPTextConfig(**_STACK, projection_dim=_TEXT)) for _ in range(2)]
    parts = _numbered(*clips, _t5(), _text.LlamaForCausalLM(_text.LlamaConfig(**_STACK)))
    scheduler = _stock.FlowMatchEulerDiscreteScheduler()
    return _stock.HiDreamImagePipeline(scheduler, _image_vae(), transformer=transformer, **parts)


def _flux_parts(**options: Any) -> dict[str, Any]:
    transformer = _stock.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=3,
        attention_head_dim=32,
        axes_dims_rope=[8, 12, 12],
        in_channels=4 * _CHANNELS,
        joint_attention_dim=_TEXT,
        pooled_projection_dim=_TEXT,
        **options,
    )
    return {"transformer": transformer, **_numbered(_text.CLIPTextModel(_text.CLIPTextConfig(**_STACK)), _t5())}


def _flux() -> Any:
    scheduler = _stock.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return _stock.FluxPipeline(scheduler, _image_vae(), **_flux_parts(guidance_embeds=True))


def _wan() -> Any:
    channels = {"in_channels": _CHANNELS, "out_channels": _CHANNELS, "text_dim": _TEXT}
    return _stock.WanPipeline(
        vae=_stock.AutoencoderKLWan(base_dim=8, z_dim=_CHANNELS, num_res_blocks=1),
        transformer=_stock.WanTransformer3DModel(
            num_layers=3, num_attention_heads=3, attention_head_dim=32, ffn_dim=256, **channels
        ),
        scheduler=_stock.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3),
        **_numbered(_t5("UMT5")),
    )


class PyramidFlow:
    """No library has a pipeline for it."""

    def __init__(self) -> None:
        vae = {"encoder_out_channels": _CHANNELS, "decoder_in_channels": _CHANNELS} | {
            f"{half}_{key}": value
            for half in ("encoder", "decoder")
            for key, value in (_VAE | {"layers_per_block": [1] * 4}).items()
            if key != "latent_channels"
        }
        self.vae: Any = load_object("xbackend.models.pyramid_flow.vae:CausalVideoVAE")(**vae)

    def save_pretrained(self, folder: Path) -> None:
        parts = _flux_parts()
        parts |= {"diffusion_transformer_768p": parts.pop("transformer"), "causal_video_vae": self.vae}
        for name, part in parts.items():
            part.save_pretrained(folder / name)
        config = folder / "diffusion_transformer_768p/config.json"
        config.write_text(config.read_text().replace("FluxTransformer2DModel", "PyramidFluxTransformer"))


PIPELINES: dict[str, Callable[[], Any]] = {
    "cogvideox": functools.partial(_cogvideox, from_image=False),
    "cogvideox-i2v": functools.partial(_cogvideox, from_image=True),
    "hidream": _hidream,
    "flux": _flux,
    "wan": _wan,
    "pyramid_flow": PyramidFlow,
}
