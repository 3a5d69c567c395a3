"""The jobs that the speed benchmarks run, with made-up data."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runs import write_job
from xbackend.data.indexed import write_tokens
from xbackend.spec.diffusion import RANDOM, VAE
from xbackend.spec.registry import family_spec

Tables = dict[str, Any]
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
TOKENS = 1 << 20


def llama(platform: str, tiny: bool = False) -> Tables:
    if tiny:
        return _on(platform, 2, 8) | _llama((2, 32, 64, 4), 256, 16)
    sizes, seq_len = ((8, 512, 1408, 8), 512) if platform == "cpu" else ((18, 2048, 5632, 16), 4096)
    return _on(platform, 2, 8) | _llama(sizes, 32000, seq_len)


def small_llama(layers: int = 4, seq_len: int = 128) -> Tables:
    return _on("cpu", 1, 8) | _llama((layers, 128, 352, 4), 1024, seq_len)


def _llama(sizes: tuple[int, ...], words: int, seq_len: int) -> Tables:
    config = {"vocab_size": words, "max_position_embeddings": seq_len, **dict(zip(_SIZES, sizes, strict=True))}
    return {"model": {"family": "llama", "config": config}, "data": {"path": "tokens", "seq_len": seq_len}}


def cogvideox(platform: str, tiny: bool = False) -> Tables:
    """Version 1.5: small on the CPU, and the 5B one elsewhere. The encoders are toys: their results are cached."""
    spec: Any = family_spec("cogvideox")
    toy, preset = spec.toy({}, 1, 1), spec.merge(spec.presets["cogvideox1.5-5b"], {})
    config = {key: value for key, value in preset.items() if value is not None}
    config |= {VAE: toy[VAE], "text_encoder": toy["text_encoder"] | {"d_model": config["text_embed_dim"]}}
    data = {"sizes": ["720x480"], "frames": [37], "caption_tokens": 226}
    if platform == "cpu":
        config |= {"num_layers": 4, "num_attention_heads": 6, "time_embed_dim": 128}
        data |= {"sizes": ["256x256"], "frames": [53]}
    if tiny:
        config |= {"num_layers": 2, "num_attention_heads": 1, "time_embed_dim": 32}
        data = {"sizes": ["32x32"], "frames": [5], "caption_tokens": 8}
    return _on(platform, 1, 4 if platform == "cpu" else 1) | {
        "model": {"family": "cogvideox", "config": config, "components": dict.fromkeys((VAE, "text_encoder"), RANDOM)},
        "data": data | {"path": "clips", "short_clips": "pad", "cache": "cache"},
    }


def _on(platform: str, micro_batch: int, global_batch: int) -> Tables:
    precision, ranks = ("fp32", 2) if platform == "cpu" else ("bf16", 1)
    train = {"micro_batch_size": micro_batch, "global_batch_size": global_batch, "precision": precision}
    return {"train": train, "cluster": {"devices_per_node": ranks}}


def changed(tables: Tables, **changes: dict[str, Any]) -> Tables:
    return {name: tables.get(name, {}) | changes.get(name, {}) for name in tables | changes}


def lay_out(folder: Path, tables: Tables, steps: int, tokens: int = TOKENS) -> Path:
    """The job's file, beside its data."""
    if tables["data"]["path"] == "tokens":
        words = tables["model"]["config"]["vocab_size"]
        write_tokens(folder / "tokens", [(np.random.default_rng(0).integers(words, size=tokens), True)], words)
    elif not (clips := folder / "clips").exists():
        clips.mkdir()
        _write_clip(clips / "clip.mp4", tables["data"]["frames"][0])
        (clips / "clip.txt").write_text("a clip")
    return write_job(folder, changed(tables, train={"steps": steps}))


def _write_clip(path: Path, frames: int) -> None:
    import av

    with av.open(str(path), "w") as file:
        stream: Any = file.add_stream("mpeg4", 16, width=64, height=64)
        for index in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 4 * index, np.uint8))))
        file.mux(stream.encode())
