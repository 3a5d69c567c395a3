"""The configs of the published CogVideoX models, and how to identify a model from its name or its tensors."""

from collections.abc import Mapping
from pathlib import Path

from xbackend.spec.family import Config

from ..diffusers_spec import PARAMETER_COUNT_PATTERN

# These configs list only what differs from the defaults of diffusers' class, which are those of the 2B model.
_CONFIG_2B = {"_class_name": "CogVideoXTransformer3DModel"}
_CONFIG_5B = _CONFIG_2B | {"num_layers": 42, "num_attention_heads": 48, "use_rotary_positional_embeddings": True}
CONFIG_V15 = _CONFIG_5B | {
    "patch_size_t": 2,
    "patch_bias": False,
    "sample_height": 96,
    "sample_width": 170,
    "sample_frames": 81,
}
#: The built-in configs that `model.source` can name.
PRESETS: Mapping[str, Config] = {
    "cogvideox1.5-5b": CONFIG_V15,
    "cogvideox1.5-5b-i2v": CONFIG_V15 | {"in_channels": 32, "ofs_embed_dim": 512},
    "cogvideox-2b": _CONFIG_2B,
    "cogvideox-5b": _CONFIG_5B,
    "cogvideox-5b-i2v": _CONFIG_5B | {"in_channels": 32, "use_learned_positional_embeddings": True},
}

_HUB_OWNERS = ("THUDM", "zai-org")
#: The name of each preset on the hub.
_HUB_NAMES = {
    "cogvideox1.5-5b": "CogVideoX1.5-5B",
    "cogvideox1.5-5b-i2v": "CogVideoX1.5-5B-I2V",
    "cogvideox-2b": "CogVideoX-2b",
    "cogvideox-5b": "CogVideoX-5b",
    "cogvideox-5b-i2v": "CogVideoX-5b-I2V",
}
#: Maps each published model's full name, such as THUDM/CogVideoX-2b, to its preset.
PRESET_BY_HUB_NAME = {f"{owner}/{name}": preset for preset, name in _HUB_NAMES.items() for owner in _HUB_OWNERS}

#: Matches the version in a model's name, as in 1.5 or 1_5, but not a size such as 1.5b.
_VERSION_15 = r"(?<!\d)1[._-]5(?![b\d])"
#: If a model's files are absent, the first pattern that matches its name picks the preset.
NAME_PATTERNS: Mapping[str, str | None] = {
    f"{_VERSION_15}.*i2v|i2v.*{_VERSION_15}": "cogvideox1.5-5b-i2v",
    _VERSION_15: "cogvideox1.5-5b",
    "i2v": "cogvideox-5b-i2v",
    # "5b", but not "15b".
    r"(?<!\d)5b": "cogvideox-5b",
    # "2b" or "x2b" as a word of its own, or "cogvideox2b".
    r"(?<![a-z0-9])x?2b(?![a-z0-9])|cogvideox2b": "cogvideox-2b",
    # A name with any other size, such as "9b", has no preset.
    PARAMETER_COUNT_PATTERN: None,
}

_2B_WIDTH = 1920
#: A patch of version 1.5 is 2 frames deep, 2 latents high and 2 wide.
_V15_LATENTS_PER_PATCH = 8
#: A weight file is taken for CogVideoX if it has all of these tensors.
_IDENTIFYING_TENSORS = ("patch_embed.text_proj.weight", "patch_embed.proj.weight", "norm_final.weight")


def guess_hub_names(path: Path) -> list[str]:
    """Return the hub names of the models that fit the words in a path, or all of them if none does.

    For example, a path that contains "1_5" and "i2v" gives ["CogVideoX1.5-5B-I2V"].
    """
    text = str(path).lower().replace("1_5", "1.5")
    hints = [hint for hint in ("1.5", "i2v", "2b") if hint in text]
    names = []
    for preset, name in _HUB_NAMES.items():
        if "t2v" in text and "i2v" in preset:
            continue
        if all(hint in preset for hint in hints):
            names.append(name)
    return names or list(_HUB_NAMES.values())


def infer_config(shapes: Mapping[str, tuple[int, ...]], defaults: Config) -> Config | None:
    """Infer a config from the names and shapes of a weight file's tensors. Return None if it is not CogVideoX.

    `defaults` supplies the head size and the width of the time embedding if the file lacks the tensors that show them.
    """
    if not all(name in shapes for name in _IDENTIFYING_TENSORS):
        return None

    def first_dimension(name: str) -> int | None:
        return shapes[name][0] if name in shapes else None

    # Version 1.0 embeds patches with a convolution, and version 1.5 with a linear layer.
    width, input_features, *kernel_size = shapes["patch_embed.proj.weight"]
    if kernel_size:
        preset = _CONFIG_2B if width == _2B_WIDTH else _CONFIG_5B
        in_channels = input_features
    else:
        preset = CONFIG_V15
        in_channels = input_features // _V15_LATENTS_PER_PATCH

    block_indices = {name.split(".")[1] for name in shapes if name.startswith("transformer_blocks.")}
    head_size = first_dimension("transformer_blocks.0.attn1.norm_q.weight") or defaults["attention_head_dim"]
    return preset | {
        "num_layers": len(block_indices),
        "num_attention_heads": width // head_size,
        "attention_head_dim": head_size,
        "in_channels": in_channels,
        "text_embed_dim": shapes["patch_embed.text_proj.weight"][1],
        "time_embed_dim": first_dimension("time_embedding.linear_1.weight") or defaults["time_embed_dim"],
        "ofs_embed_dim": first_dimension("ofs_embedding.linear_1.weight"),
        "use_learned_positional_embeddings": "patch_embed.pos_embedding" in shapes,
    }
