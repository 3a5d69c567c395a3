"""Hold the planner's peak tensor memory to real runs, over families, engines, layouts and recompute."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from xbackend.data.samples import Sample
from xbackend.hardware.table import hardware_table
from xbackend.job.checks import settle_layout
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.job.file import JobFile, validate_job
from xbackend.job.model import ResolvedModel, resolve_model
from xbackend.job.schema import Job
from xbackend.kernels.tracer import LiveTensors
from xbackend.launch.processes import preload
from xbackend.launch.workers import run_workers
from xbackend.messages import collected_notes
from xbackend.modeling.loading import load_family
from xbackend.modeling.weights import fill_random
from xbackend.planner.estimate import Estimator
from xbackend.planner.workload import largest_sample
from xbackend.ranks import RankInfo
from xbackend.spec.registry import backend_spec, family_specs
from xbackend.training.batches import micro_batches

_MEAN, _WORST = 0.05, 0.10
_HEADS = {"num_attention_heads": 4, "attention_head_dim": 32}
_ROTARY = {"axes_dims_rope": [8, 12, 12]}
_LLAMA = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
_FLUX = _HEADS | _ROTARY | {"num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 128}
_VIDEO = {"sizes": "160x128", "frames": 17, "caption_tokens": 32}
#: Each one's source, changes to its config, and data.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "llama": (
        "llama-7b",
        _LLAMA | {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 64},
        {"seq_len": 256},
    ),
    "gpt2": (
        "gpt2-medium",
        {"vocab_size": 4096, "n_embd": 192, "n_head": 4, "n_layer": 4, "n_positions": 256},
        {"seq_len": 256},
    ),
    "cogvideox": ("cogvideox1.5-5b", _HEADS | {"num_layers": 4, "text_embed_dim": 128, "time_embed_dim": 64}, _VIDEO),
    "wan": ("wan2.1-t2v-1.3b", _HEADS | {"num_layers": 4, "ffn_dim": 512, "text_dim": 128}, _VIDEO),
    "flux": ("flux.1-dev", _FLUX, {"sizes": "256x256", "caption_tokens": 32}),
    "pyramid_flow": ("pyramid-flow-miniflux", _FLUX, {"sizes": "192x192", "frames": 17, "caption_tokens": 32}),
    "hidream": (
        "hidream-i1",
        _HEADS
        | _ROTARY
        | {"num_layers": 1, "num_single_layers": 2, "caption_channels": [64, 64], "llama_layers": [0, 1, 1]},
        {"sizes": "256x256", "caption_tokens": 32},
    ),
}
#: A model, its ranks, and `--set`s, with the table's name left out where it is `parallel`.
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
""".strip().split("\n")


def job_of(case: str) -> tuple[Job, ResolvedModel]:
    name, ranks, *settings = case.split()
    source, config, data = MODELS[name]
    tables = {
        "model": {"source": source, "config": dict(config)},
        "data": dict(data),
        "train": {"steps": 2, "global_batch_size": 4},
        "parallel": {"bucket_elements": 200_000},
        "cluster": {"devices_per_node": int(ranks)},
    }
    overrides = [text if "." in text.partition("=")[0] else f"parallel.{text}" for text in settings]
    with collected_notes():
        model = resolve_model(file := JobFile(validate_job(tables, overrides, {}, str), name, Path()))
        return settle_layout(file.job, model.sizes), model


class _OnDevice(LiveTensors):
    def count(self, storage: torch.UntypedStorage) -> None:
        if storage.device.type != "meta":
            super().count(storage)


def measure(rank_info: RankInfo, job: Job, model: ResolvedModel, platform: str) -> int:
    """The most bytes in tensors during the second update."""
    family, live, resize = load_family(model, job.train.precision), _OnDevice(), torch.UntypedStorage.resize_
    samples: list[Sample] = [largest_sample(job, family)] * job.global_batch_size

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)
        live.count(storage)

    with backend_spec(platform).load(job.backend) as backend:
        backend.start(rank_info)
        if backend.device.type == "cpu":
            backend.to_device = torch.clone  # type: ignore[assignment]  # So that a batch counts, as on a device.
        batches = micro_batches(job, family, samples, 0, 1)
        with mock.patch.object(torch.UntypedStorage, "resize_", counted_resize), live:
            engine = engine_spec(job.parallel.engine).load(job, family, backend)
            fill_random(engine.pieces("weight"), family, 0, no_zeros=False)
            engine.start_average()
            engine.weights_changed()
            for _ in range(2):
                live.peak = live.live
                engine.backward(batches)
                engine.step(1e-4)
    return live.peak


def error_of(case: str, platform: str = "cpu") -> tuple[float, int]:
    """The estimate over the measurement, less one, on the fullest rank. Then the measurement."""
    job, model = job_of(case)
    # Tensors take the same on all of a platform's devices that fuse attention, also in fp32.
    row = next(row for row in hardware_table().values() if row.platform == platform)
    measured = max(
        run_workers(job.world_size, "benchmarks.planner_memory:measure", job, model, row.platform, timeout=600)
    )
    return max(stage.tensors for stage in Estimator(job, model, row)(job).stages) / measured - 1, measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases that have this text")
    parser.add_argument("--platform", default="cpu", help="on another, only the cases of one rank run")
    options, errors = parser.parse_args(), []
    runtimes = [engine_spec(name).runtime for name in engine_names()] + [spec.runtime for spec in family_specs()]
    preload(["xbackend.planner.estimate", "xbackend.training.run", *runtimes])
    for case in (case for case in CASES if options.only in case):
        if options.platform != "cpu" and case.split()[1] != "1":
            continue
        error, measured = error_of(case, options.platform)
        errors.append(abs(error))
        print(f"{error:+7.1%} of {measured / 2**20:6.1f} MiB  {case}", flush=True)
    print(f"{len(errors)} cases: off by {statistics.mean(errors):.1%} on average, and {max(errors):.1%} at worst")
    sys.exit(statistics.mean(errors) > _MEAN or max(errors) > _WORST)


if __name__ == "__main__":
    main()
