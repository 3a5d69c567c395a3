"""Compare the planner's peak tensor memory with real runs, over families, engines, layouts and recompute modes."""

import argparse
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.runs import MIB, TIMEOUT_SECONDS, ResolvedJob, Table, resolve_job
from xbackend.data.samples import Sample
from xbackend.family import Family
from xbackend.hardware.table import load_hardware_table
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.job.file import JobFile, validate_job
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.kernels.tracer import LiveTensors
from xbackend.launch.processes import preload
from xbackend.launch.workers import run_workers
from xbackend.libraries.extensions import hide_extensions
from xbackend.messages import collected_notes
from xbackend.modeling.loading import load_family
from xbackend.modeling.weights import fill_random
from xbackend.planner.estimate import Estimator
from xbackend.planner.workload import make_largest_sample
from xbackend.ranks import RankInfo
from xbackend.spec.registry import backend_spec, family_specs
from xbackend.training.batches import build_micro_batches

_ALLOWED_MEAN_ERROR = 0.05
_ALLOWED_WORST_ERROR = 0.10


@dataclass(frozen=True)
class _SmallModel:
    """A preset if there is one, the config's values that make the model small, and the job's `[data]` table."""

    source: str | None
    config: Table
    data: Table


class MemoryComparison(NamedTuple):
    #: The estimate divided by the measurement, minus one.
    error: float
    measured_bytes: int


_HEADS = {"num_attention_heads": 4, "attention_head_dim": 32}
_ROTARY_HEADS = _HEADS | {"axes_dims_rope": [8, 12, 12]}
_FLUX = _ROTARY_HEADS | {"num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 128}
_TEXT_DATA = {"seq_len": 256}
_IMAGE_DATA = {"sizes": "256x256", "caption_tokens": 32}
_VIDEO_DATA = {"sizes": "160x128", "frames": 17, "caption_tokens": 32}
_SMALL_TEXT_MODEL = {"vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
_SMALL_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 128, "intermediate_size": 512}
_MODELS = {
    "llama": _SmallModel(
        source="llama-7b",
        config={
            "vocab_size": 4096,
            "hidden_size": 256,
            "intermediate_size": 688,
            "num_attention_heads": 4,
            "num_hidden_layers": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
        },
        data=_TEXT_DATA,
    ),
    "gpt2": _SmallModel(
        source="gpt2-medium",
        config={"vocab_size": 4096, "n_embd": 192, "n_head": 4, "n_layer": 4, "n_positions": 256},
        data=_TEXT_DATA,
    ),
    "qwen3_moe": _SmallModel(
        source="qwen3-30b-a3b",
        config={
            **_SMALL_TEXT_MODEL,
            **_SMALL_EXPERTS,
            "num_experts": 16,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
        data=_TEXT_DATA,
    ),
    "deepseek_v3": _SmallModel(
        source="deepseek-v3",
        config={
            **_SMALL_TEXT_MODEL,
            **_SMALL_EXPERTS,
            "first_k_dense_replace": 1,
            "n_routed_experts": 16,
            "n_group": 4,
            "topk_group": 2,
            "num_key_value_heads": 4,
            "q_lora_rank": 128,
            "kv_lora_rank": 64,
            "qk_nope_head_dim": 48,
            "qk_rope_head_dim": 16,
            "v_head_dim": 48,
        },
        data=_TEXT_DATA,
    ),
    # Sinks, and sliding windows in every other layer.
    "gpt_oss": _SmallModel(
        source=None,
        config={
            **_SMALL_TEXT_MODEL,
            "model_type": "gpt_oss",
            "intermediate_size": 128,
            "num_local_experts": 8,
            "num_key_value_heads": 2,
            "sliding_window": 64,
        },
        data=_TEXT_DATA,
    ),
    # Three layers of linear attention, and then one of full attention.
    "qwen3_5": _SmallModel(
        source=None,
        config={
            **_SMALL_TEXT_MODEL,
            "model_type": "qwen3_5_text",
            "intermediate_size": 512,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
        },
        data=_TEXT_DATA,
    ),
    "cogvideox": _SmallModel(
        source="cogvideox1.5-5b",
        config=_HEADS | {"num_layers": 4, "text_embed_dim": 128, "time_embed_dim": 64},
        data=_VIDEO_DATA,
    ),
    "wan": _SmallModel(
        source="wan2.1-t2v-1.3b",
        config=_HEADS | {"num_layers": 4, "ffn_dim": 512, "text_dim": 128},
        data=_VIDEO_DATA,
    ),
    "flux": _SmallModel(source="flux.1-dev", config=_FLUX, data=_IMAGE_DATA),
    "pyramid_flow": _SmallModel(source="pyramid-flow-miniflux", config=_FLUX, data=_VIDEO_DATA | {"sizes": "192x192"}),
    "hidream": _SmallModel(
        source="hidream-i1",
        config={
            **_ROTARY_HEADS,
            "num_layers": 1,
            "num_single_layers": 2,
            "caption_channels": [64, 64],
            "llama_layers": [0, 1, 1],
        },
        data=_IMAGE_DATA,
    ),
}
#: Each case is a model, a number of ranks, and settings as for `--set`. A key without a table is in `[parallel]`.
CASES = """
llama 1 engine=megatron
llama 2 engine=megatron zero=0 train.precision=bf16
llama 2 engine=megatron tp=2 sequence_parallel=true train.micro_batch_size=2
llama 2 engine=megatron pp=2 memory.recompute=selective
llama 2 engine=megatron cp=2 train.micro_batch_size=2 ema.decay=0.9
llama 2 engine=megatron train.precision=bf16 train.fp32_gradients=false memory.recompute=full
gpt2 2 engine=megatron pp=2 virtual_stages=2
gpt2 2 engine=megatron tp=2 lora.rank=8
cogvideox 2 engine=megatron tp=2 memory.recompute=full
hidream 1 engine=megatron lora.rank=8 memory.frozen_dtype=float8
pyramid_flow 2 engine=megatron cp=2
llama 2 engine=deepspeed zero=0
llama 2 engine=deepspeed zero=1 memory.recompute=full
llama 2 engine=deepspeed zero=1 train.precision=bf16
llama 2 engine=deepspeed zero=2 train.micro_batch_size=2
llama 2 engine=deepspeed zero=3 memory.recompute=selective
gpt2 2 engine=deepspeed zero=2 train.precision=bf16 memory.recompute=full
gpt2 2 engine=deepspeed pp=2
cogvideox 2 engine=deepspeed zero=3 train.precision=bf16
flux 1 engine=deepspeed lora.rank=8 optimizer.name=adamw_optimi train.precision=bf16
llama 1 engine=mesh train.global_batch_size=1
llama 2 engine=mesh zero=0
llama 2 engine=mesh zero=1 train.precision=bf16
llama 2 engine=mesh zero=3 memory.recompute=full
llama 2 engine=mesh tp=2 sequence_parallel=true
gpt2 2 engine=mesh pp=2
wan 2 engine=mesh zero=2 memory.recompute=selective
hidream 2 engine=mesh zero=3
qwen3_5 1 engine=megatron
qwen3_5 2 engine=mesh zero=3 memory.recompute=full
qwen3_moe 2 engine=megatron
qwen3_moe 2 engine=megatron ep=2 train.micro_batch_size=2
qwen3_moe 2 engine=megatron ep=2 zero=0 train.precision=bf16 memory.recompute=full
qwen3_moe 2 engine=megatron ep=2 lora.rank=8
qwen3_moe 2 engine=megatron tp=2 sequence_parallel=true
qwen3_moe 4 engine=megatron ep=2 cp=2 memory.recompute=selective
deepseek_v3 4 engine=megatron ep=2 pp=2
gpt_oss 2 engine=megatron ep=2 memory.recompute=selective
qwen3_moe 2 engine=deepspeed zero=1 train.precision=bf16
qwen3_moe 2 engine=deepspeed zero=2
deepseek_v3 2 engine=deepspeed zero=3 memory.recompute=full
qwen3_moe 2 engine=mesh zero=1
qwen3_moe 2 engine=mesh zero=3 memory.recompute=full
qwen3_moe 2 engine=mesh ep=2 zero=0
qwen3_moe 2 engine=mesh ep=2 zero=3 train.precision=bf16
qwen3_moe 2 engine=mesh tp=2 zero=2
qwen3_moe 4 engine=mesh ep=2 zero=3 memory.recompute=full
qwen3_moe 4 engine=mesh ep=2 zero=1 train.precision=bf16 train.global_batch_size=8
deepseek_v3 2 engine=mesh ep=2 zero=2 train.micro_batch_size=2
gpt_oss 2 engine=mesh ep=2 zero=3 lora.rank=8
""".strip().split("\n")


class _Case(NamedTuple):
    model_name: str
    ranks: int
    #: Arguments for `--set`.
    overrides: list[str]


def _parse_case(line: str) -> _Case:
    """Parse a line of `CASES`. For example, "llama 2 tp=2" gives `_Case("llama", 2, ["parallel.tp=2"])`."""
    model_name, ranks, *settings = line.split()
    overrides = []
    for setting in settings:
        key, _, _ = setting.partition("=")
        overrides.append(setting if "." in key else f"parallel.{setting}")
    return _Case(model_name, int(ranks), overrides)


def _make_job(case: _Case) -> ResolvedJob:
    model = _MODELS[case.model_name]
    tables = {
        "model": {"source": model.source, "config": dict(model.config)},
        "data": dict(model.data),
        "train": {"steps": 2, "global_batch_size": 4},
        "parallel": {"bucket_elements": 200_000},
        "cluster": {"devices_per_node": case.ranks},
    }
    with collected_notes():
        job = validate_job(tables, case.overrides, {}, str)
    return resolve_job(JobFile(job, case.model_name, Path()))


class _LiveDeviceTensors(LiveTensors):
    """Counts live tensors except those on the meta device, where an engine first builds the model."""

    def count(self, storage: torch.UntypedStorage) -> None:
        if storage.device.type != "meta":
            super().count(storage)


def _make_samples(job: Job, model: ResolvedModel, family: Family) -> list[Sample]:
    """Return a global batch of the largest samples. Text is random, since equal tokens all choose the same experts."""
    sample = make_largest_sample(job, model, family)
    if "tokens" in sample.values:
        tokens = np.random.default_rng(0).integers(model.sizes.vocabulary, size=job.data.seq_len)
        sample = replace(sample, values={**sample.values, "tokens": tokens})
    return [sample] * job.global_batch_size


def measure(rank_info: RankInfo, job: Job, model: ResolvedModel, platform: str) -> int:
    """Make two updates on one rank, and return the most bytes in tensors during the second."""
    family = load_family(model, job.train.precision)
    samples = _make_samples(job, model, family)
    live_tensors = _LiveDeviceTensors()
    stock_resize = torch.UntypedStorage.resize_

    def resize_and_count(storage: torch.UntypedStorage, size: int) -> None:
        # Engines free and refill sharded weights by resizing their storage, which no dispatch mode sees.
        stock_resize(storage, size)
        live_tensors.count(storage)

    with backend_spec(platform).load(job.backend) as backend:
        backend.start(rank_info)
        if backend.device.type == "cpu":
            # Copy each batch, so that its memory is counted as it would be on an accelerator.
            backend.to_device = torch.clone  # type: ignore[assignment]
        batches = build_micro_batches(job, family, samples, 0, 1)

        with mock.patch.object(torch.UntypedStorage, "resize_", resize_and_count), live_tensors:
            engine = engine_spec(job.parallel.engine).load(job, family, backend)
            fill_random(engine.pieces("weight"), family, 0, no_zeros=False)
            engine.start_average()
            engine.weights_changed()
            for _ in range(2):
                live_tensors.peak_bytes = live_tensors.live_bytes
                engine.backward(batches)
                engine.step(1e-4)
    return live_tensors.peak_bytes


def compare_peak_memory(case: str, platform: str = "cpu") -> MemoryComparison:
    """Run one of `CASES`, and compare the highest peak of any rank with the planner's estimate."""
    resolved = _make_job(_parse_case(case))
    job = resolved.job
    worker = "benchmarks.planner_memory:measure"
    measured_bytes = max(run_workers(job.world_size, worker, job, resolved.model, platform, timeout=TIMEOUT_SECONDS))

    # Tensor sizes are the same on all of a platform's devices that fuse attention, so any of them will do.
    hardware = next(row for row in load_hardware_table().values() if row.platform == platform)
    estimator = Estimator(job, resolved.model, hardware)
    estimated_bytes = max(stage.tensors for stage in estimator(job).memory_by_rank)
    return MemoryComparison(estimated_bytes / measured_bytes - 1, measured_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases that have this text")
    parser.add_argument("--platform", default="cpu", help="on another, only the cases of one rank run")
    options = parser.parse_args()
    # The estimates are made in this process, which must build the models as `xb` does.
    hide_extensions()

    engines = [engine_spec(name).runtime for name in engine_names()]
    families = [spec.runtime for spec in family_specs()]
    preload(["xbackend.planner.estimate", "xbackend.training.run", *engines, *families])

    cases = [case for case in CASES if options.only in case]
    if options.platform != "cpu":
        cases = [case for case in cases if _parse_case(case).ranks == 1]

    errors = []
    for case in cases:
        comparison = compare_peak_memory(case, options.platform)
        errors.append(abs(comparison.error))
        print(f"{comparison.error:+7.1%} of {comparison.measured_bytes / MIB:6.1f} MiB  {case}", flush=True)

    mean_error = statistics.mean(errors)
    worst_error = max(errors)
    print(f"{len(errors)} cases: off by {mean_error:.1%} on average, and {worst_error:.1%} at worst")
    if mean_error > _ALLOWED_MEAN_ERROR or worst_error > _ALLOWED_WORST_ERROR:
        sys.exit(1)


if __name__ == "__main__":
    main()
