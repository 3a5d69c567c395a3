"""The jobs that the speed benchmarks run, and their synthetic data."""

from pathlib import Path

import numpy as np

from benchmarks.runs import Table, Tables, write_job
from xbackend.data.indexed import write_tokens
from xbackend.spec.diffusion import RANDOM, VAE, DiffusionSpec
from xbackend.spec.registry import family_spec

CORPUS_TOKENS = 2**20
_CLIP_SIDE = 64
_CLIP_FRAMES_PER_SECOND = 16


def make_llama_job(platform: str, *, tiny: bool) -> Tables:
    """Return the Llama job of the speed comparison, at a size that suits the platform."""
    if tiny:
        tables = _llama_tables(layers=2, width=32, mlp_width=64, heads=4, vocabulary=256, seq_len=16)
    elif platform == "cpu":
        tables = _llama_tables(layers=8, width=512, mlp_width=1408, heads=8, vocabulary=32000, seq_len=512)
    else:
        tables = _llama_tables(layers=18, width=2048, mlp_width=5632, heads=16, vocabulary=32000, seq_len=4096)
    return _training_tables(platform, micro_batch_size=2, global_batch_size=8) | tables


def make_small_llama_job(layers: int = 4, seq_len: int = 128) -> Tables:
    """Return a Llama job for the CPU that is so small that start-up dominates its time."""
    tables = _llama_tables(layers=layers, width=128, mlp_width=352, heads=4, vocabulary=1024, seq_len=seq_len)
    return _training_tables("cpu", micro_batch_size=1, global_batch_size=8) | tables


def _llama_tables(*, layers: int, width: int, mlp_width: int, heads: int, vocabulary: int, seq_len: int) -> Tables:
    config = {
        "vocab_size": vocabulary,
        "max_position_embeddings": seq_len,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
    }
    return {"model": {"family": "llama", "config": config}, "data": {"path": "tokens", "seq_len": seq_len}}


def make_experts_job(*, tiny: bool) -> Tables:
    """Return a Qwen3-MoE job with 64 experts, which two CPU ranks share."""
    if tiny:
        tables = _llama_tables(layers=2, width=32, mlp_width=16, heads=4, vocabulary=256, seq_len=16)
    else:
        tables = _llama_tables(layers=4, width=512, mlp_width=256, heads=8, vocabulary=8192, seq_len=512)

    config = tables["model"]["config"]
    config.update(
        model_type="qwen3_moe",
        num_key_value_heads=2,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=config.pop("intermediate_size"),
    )
    tables["model"]["family"] = "causal"
    return _training_tables("cpu", micro_batch_size=2, global_batch_size=8) | tables | {"parallel": {"ep": 2}}


def make_cogvideox_job(platform: str, *, tiny: bool) -> Tables:
    """Return a CogVideoX 1.5 job: a small model on the CPU, and the 5B one elsewhere."""
    config = _cogvideox_5b_config()
    data: Table = {"sizes": ["720x480"], "frames": [37], "caption_tokens": 226}
    global_batch_size = 1
    if platform == "cpu":
        config.update(num_layers=4, num_attention_heads=6, time_embed_dim=128)
        data.update(sizes=["256x256"], frames=[53])
        global_batch_size = 4
    if tiny:
        config.update(num_layers=2, num_attention_heads=1, time_embed_dim=32)
        data.update(sizes=["32x32"], frames=[5], caption_tokens=8)

    tables = _training_tables(platform, micro_batch_size=1, global_batch_size=global_batch_size)
    tables["model"] = {"family": "cogvideox", "config": config, "components": {VAE: RANDOM, "text_encoder": RANDOM}}
    tables["data"] = data | {"path": "clips", "short_clips": "pad", "cache": "cache"}
    return tables


def _cogvideox_5b_config() -> Table:
    """Return the 5B transformer's config with toy encoders, which cost no time since their results are cached."""
    spec = family_spec("cogvideox")
    assert isinstance(spec, DiffusionSpec)
    preset = spec.merge(spec.presets["cogvideox1.5-5b"], {})
    config = {key: value for key, value in preset.items() if value is not None}

    toy = spec.toy({}, layers=1, heads=1)
    config[VAE] = toy[VAE]
    config["text_encoder"] = toy["text_encoder"] | {"d_model": config["text_embed_dim"]}
    return config


def _training_tables(platform: str, *, micro_batch_size: int, global_batch_size: int) -> Tables:
    """Return the tables for two ranks in fp32 on the CPU, or for one device in bf16 elsewhere."""
    is_cpu = platform == "cpu"
    return {
        "train": {
            "micro_batch_size": micro_batch_size,
            "global_batch_size": global_batch_size,
            "precision": "fp32" if is_cpu else "bf16",
        },
        "cluster": {"devices_per_node": 2 if is_cpu else 1},
    }


def with_changes(tables: Tables, **changes: Table) -> Tables:
    """Return a copy of a job with some keys changed: `with_changes(tables, train={"steps": 3})`."""
    return {name: tables.get(name, {}) | changes.get(name, {}) for name in tables | changes}


def write_job_and_data(folder: Path, tables: Tables, *, steps: int, corpus_tokens: int = CORPUS_TOKENS) -> Path:
    """Write a job of this module and the random tokens or the clip that it reads, and return the job's path."""
    clips = folder / "clips"
    if tables["data"]["path"] == "tokens":
        vocabulary = tables["model"]["config"]["vocab_size"]
        tokens = np.random.default_rng(0).integers(vocabulary, size=corpus_tokens)
        write_tokens(folder / "tokens", [(tokens, True)], vocabulary)
    elif not clips.exists():
        clips.mkdir()
        _write_clip(clips / "clip.mp4", frames=tables["data"]["frames"][0])
        (clips / "clip.txt").write_text("a clip")
    return write_job(folder, with_changes(tables, train={"steps": steps}))


def _write_clip(path: Path, *, frames: int) -> None:
    """Write a grey video that grows lighter."""
    import av

    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", _CLIP_FRAMES_PER_SECOND, width=_CLIP_SIDE, height=_CLIP_SIDE)
        for index in range(frames):
            pixels = np.full((_CLIP_SIDE, _CLIP_SIDE, 3), 4 * index, np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
