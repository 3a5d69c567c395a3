"""Pipelines in the published folder layouts, with random weights, small enough to learn a few clips on a CPU."""

import functools
from collections.abc import Callable
from pathlib import Path

from benchmarks.untyped import StockObject, diffusers, transformers
from xbackend.data.tokenizer import stock_byte_tokenizer
from xbackend.spec.registry import load_object

#: The clips are squares of this many pixels.
SIDE = 48
LATENT_SIDE = SIDE // 8
FRAMES = 9
CAPTION_TOKENS = 10

_LATENT_CHANNELS = 4
_TEXT_WIDTH = 32
_BYTE_VOCABULARY = 256
_CLIP_TOKENS = 77
_VAE_CONFIG = {"block_out_channels": [8, 16, 16, 32], "layers_per_block": 1, "norm_num_groups": 2}
#: The config of a CLIP or Llama text encoder.
_ENCODER_CONFIG = {
    "vocab_size": _BYTE_VOCABULARY,
    "hidden_size": _TEXT_WIDTH,
    "intermediate_size": _TEXT_WIDTH,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
#: The config of a T5 or UMT5 text encoder.
_T5_CONFIG = {
    "vocab_size": _BYTE_VOCABULARY,
    "d_model": _TEXT_WIDTH,
    "d_ff": _TEXT_WIDTH,
    "num_layers": 1,
    "num_heads": 1,
}


def _byte_tokenizer() -> StockObject:
    tokenizer = stock_byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.model_max_length = _CLIP_TOKENS
    return tokenizer


def _t5() -> StockObject:
    return transformers.T5EncoderModel(transformers.T5Config(**_T5_CONFIG))


def _projecting_clip() -> StockObject:
    config = transformers.CLIPTextConfig(**_ENCODER_CONFIG, projection_dim=_TEXT_WIDTH)
    return transformers.CLIPTextModelWithProjection(config)


def _text_components(*encoders: StockObject) -> dict[str, StockObject]:
    """Give each encoder a tokenizer, and name them as diffusers does: `text_encoder`, `text_encoder_2`, and so on."""
    components = {}
    for number, encoder in enumerate(encoders, start=1):
        suffix = "" if number == 1 else f"_{number}"
        components[f"text_encoder{suffix}"] = encoder
        components[f"tokenizer{suffix}"] = _byte_tokenizer()
    return components


def _image_vae() -> StockObject:
    return diffusers.AutoencoderKL(
        **_VAE_CONFIG,
        latent_channels=_LATENT_CHANNELS,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        sample_size=1024,
        shift_factor=0.0,
    )


def _cogvideox(*, from_image: bool) -> StockObject:
    """Return a CogVideoX 1.5 pipeline, for text to video or for image to video."""
    pipeline_class = diffusers.CogVideoXPipeline
    in_channels = _LATENT_CHANNELS
    ofs_embed_dim = None
    if from_image:
        pipeline_class = diffusers.CogVideoXImageToVideoPipeline
        in_channels = 2 * _LATENT_CHANNELS
        ofs_embed_dim = 64

    transformer = diffusers.CogVideoXTransformer3DModel(
        num_layers=3,
        num_attention_heads=3,
        attention_head_dim=32,
        in_channels=in_channels,
        out_channels=_LATENT_CHANNELS,
        time_embed_dim=64,
        ofs_embed_dim=ofs_embed_dim,
        text_embed_dim=_TEXT_WIDTH,
        max_text_seq_length=CAPTION_TOKENS,
        sample_height=LATENT_SIDE,
        sample_width=LATENT_SIDE,
        sample_frames=FRAMES,
        patch_size_t=2,
        use_rotary_positional_embeddings=True,
    )
    text_components = _text_components(_t5())
    vae = diffusers.AutoencoderKLCogVideoX(**_VAE_CONFIG, latent_channels=_LATENT_CHANNELS, invert_scale_latents=True)
    scheduler = diffusers.CogVideoXDDIMScheduler(
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
        snr_shift_scale=1.0,
        clip_sample=False,
        timestep_spacing="trailing",
    )
    return pipeline_class(vae=vae, transformer=transformer, scheduler=scheduler, **text_components)


def _hidream() -> StockObject:
    transformer = diffusers.HiDreamImageTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        axes_dims_rope=[8, 12, 12],
        patch_size=2,
        in_channels=_LATENT_CHANNELS,
        max_resolution=[LATENT_SIDE, LATENT_SIDE],
        caption_channels=[_TEXT_WIDTH, _TEXT_WIDTH],
        text_emb_dim=2 * _TEXT_WIDTH,
        llama_layers=[0, 0, 0],
    )
    encoders = [_projecting_clip(), _projecting_clip(), _t5()]
    encoders.append(transformers.LlamaForCausalLM(transformers.LlamaConfig(**_ENCODER_CONFIG)))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.HiDreamImagePipeline(
        scheduler, _image_vae(), transformer=transformer, **_text_components(*encoders)
    )


def _flux_components(*, guidance_embeds: bool) -> dict[str, StockObject]:
    """Return the transformer and the text components, which Flux and pyramid flow have in common."""
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=3,
        attention_head_dim=32,
        axes_dims_rope=[8, 12, 12],
        in_channels=4 * _LATENT_CHANNELS,
        joint_attention_dim=_TEXT_WIDTH,
        pooled_projection_dim=_TEXT_WIDTH,
        guidance_embeds=guidance_embeds,
    )
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**_ENCODER_CONFIG))
    return {"transformer": transformer, **_text_components(clip, _t5())}


def _flux() -> StockObject:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, _image_vae(), **_flux_components(guidance_embeds=True))


def _wan() -> StockObject:
    vae = diffusers.AutoencoderKLWan(base_dim=8, z_dim=_LATENT_CHANNELS, num_res_blocks=1)
    transformer = diffusers.WanTransformer3DModel(
        num_layers=3,
        num_attention_heads=3,
        attention_head_dim=32,
        ffn_dim=256,
        in_channels=_LATENT_CHANNELS,
        out_channels=_LATENT_CHANNELS,
        text_dim=_TEXT_WIDTH,
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    umt5 = transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5_CONFIG))
    return diffusers.WanPipeline(vae=vae, transformer=transformer, scheduler=scheduler, **_text_components(umt5))


class PyramidFlow:
    """As much of a pipeline as the benchmark needs for pyramid flow, which no library has a pipeline for."""

    def __init__(self) -> None:
        config: dict[str, object] = {"encoder_out_channels": _LATENT_CHANNELS, "decoder_in_channels": _LATENT_CHANNELS}
        for half in ("encoder", "decoder"):
            config[f"{half}_block_out_channels"] = _VAE_CONFIG["block_out_channels"]
            config[f"{half}_layers_per_block"] = [1, 1, 1, 1]
            config[f"{half}_norm_num_groups"] = _VAE_CONFIG["norm_num_groups"]
        vae_class = load_object("xbackend.models.pyramid_flow.vae:CausalVideoVAE")
        self.vae: StockObject = vae_class(**config)

    def save_pretrained(self, folder: Path) -> None:
        """Write the VAE and new random Flux components, under the folder and class names of the published model."""
        components = _flux_components(guidance_embeds=False)
        components["diffusion_transformer_768p"] = components.pop("transformer")
        components["causal_video_vae"] = self.vae
        for name, component in components.items():
            component.save_pretrained(folder / name)

        config = folder / "diffusion_transformer_768p" / "config.json"
        config.write_text(config.read_text().replace("FluxTransformer2DModel", "PyramidFluxTransformer"))


PIPELINES: dict[str, Callable[[], StockObject]] = {
    "cogvideox": functools.partial(_cogvideox, from_image=False),
    "cogvideox-i2v": functools.partial(_cogvideox, from_image=True),
    "hidream": _hidream,
    "flux": _flux,
    "wan": _wan,
    "pyramid_flow": PyramidFlow,
}
