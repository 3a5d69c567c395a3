"""`--rehearse`: the same job at toy size, with no downloads."""

import math
import re
from dataclasses import replace

from xbackend.errors import InputError
from xbackend.job.checks import divisors, model_problems, require_settled
from xbackend.job.file import JobFile
from xbackend.job.model import resolve_model_offline
from xbackend.job.schema import Job, Model, WeightedPath
from xbackend.messages import note
from xbackend.spec.diffusion import (
    RANDOM,
    SCHEDULER,
    TOY_CAPTION_TOKENS,
    TRANSFORMER,
    DiffusionRules,
    DiffusionSpec,
    Shape,
)
from xbackend.spec.intents import Intents
from xbackend.spec.registry import family_spec

STEPS = 3
_GENERATED = "builtin:rehearsal"
# Every layout up to TP x CP = 4 and PP = 4 divides these, so they all rehearse the same training.
_LAYERS, _HEADS, _SEQ_LEN, _GLOBAL_BATCH = 8, 12, 48, 24
_TOY_FRAMES = 9
_KEPT_INTENTS = {"threads", "expandable_segments", "allocator", "deterministic", "tf32", "log_level", "timeout_seconds"}
_KEPT_INTENTS |= {"blocking_launch", "blocking_wait", "visible_devices", "fused_kernels"}
_NETWORK_VARIABLES = ("SOCKET_", "_IB_", "_RDMA_", "_IF_", "_NET", "_COMM_ID")


def rehearsal(file: JobFile, devices: int | None, available: int | None = None) -> JobFile:
    """The toy version of a job, on `devices`, or on at most two data-parallel replicas that fit `available`."""
    job, parallel = file.job, file.job.parallel
    replica = parallel.ranks_per_replica
    if devices is None:
        stated = job.cluster.nodes * (job.cluster.devices_per_node or available or replica)
        devices = replica * (2 if min(stated, available or stated) >= 2 * replica else 1)
    # Interleaving needs whole rounds of micro-batches.
    replicas, one_round = max(devices // replica, 1), parallel.pp if parallel.virtual_stages > 1 else 1
    batch = math.lcm(_GLOBAL_BATCH, replicas * one_round)
    # At toy size a pass costs the same whatever it holds, so there are only enough to accumulate and fill a pipeline.
    sizes = [
        size for size in divisors(batch // (replicas * one_round)) if size * replicas * max(2, parallel.pp) <= batch
    ]
    require_settled(file.job, only="model.family")
    if standing := [key for key, reason in job.unsettled.items() if reason]:
        note(f"a rehearsal goes past what is unsettled: {', '.join(standing)}")
    model, rules = _toy_model(file)
    text = {"seq_len": math.lcm(_SEQ_LEN, parallel.tp * parallel.cp), "tokenizer": "bytes"}
    job = _with_toy_media(job, rules) if rules else job.with_values(data=text)
    held_out = {"split": [3, 1]} if job.eval.path or (rules and any(job.data.split[1:])) else {}
    job = job.with_values(
        data={"path": [WeightedPath(path=_GENERATED)], "text_key": "text", "cache": None, **held_out},
        train={
            "steps": STEPS,
            "epochs": None,
            "max_epochs": None,
            "micro_batch_size": max(sizes, default=1),
            "global_batch_size": batch,
            "accumulation_steps": None,
            # Three updates are too few for the scale to find its level.
            "loss_scale": min(job.train.loss_scale, 256.0),
        },
        schedule={"warmup_steps": 1, "warmup_ratio": None} if _warms_up(job) else {},
        eval={"max_samples": _GLOBAL_BATCH, "path": None, "captions": None},
        memory={"swap_blocks": min(job.memory.swap_blocks, _LAYERS // 2)},
        cluster={"nodes": 1, "devices_per_node": devices, "master_addr": None},
        checkpoint={"resume": False, "start_from": None},
        output={"dir": None, "log_every_steps": 1},
    )
    local = {
        "model": model,
        "unsettled": {},
        # An adapter fits only the real model, as do targets that name its layers by number.
        "lora": job.lora and job.lora.model_copy(update={"adapter": None, "targets": _layer_kinds(job.lora.targets)}),
        # At toy size, threads only wait for each other, and on a busy machine for long.
        "backend": Intents.model_validate(
            {"threads": 1} | job.backend.model_dump(include=_KEPT_INTENTS, exclude_unset=True)
        ),
        "env": {name: value for name, value in job.env.items() if not is_network_variable(name)},
    }
    return replace(file, job=job.model_copy(update=local))


def is_network_variable(name: str) -> bool:
    """Whether a collective library's variable ties it to one site's network."""
    return name.partition("_")[0].endswith(("CCL", "GLOO")) and any(part in name for part in _NETWORK_VARIABLES)


def _layer_kinds(targets: list[str] | None) -> list[str] | None:
    return targets and sorted({re.sub(r"(?<![^.])\d+(?![^.])", "*", target) for target in targets})


def _warms_up(job: Job) -> bool:
    return bool(job.schedule.warmup_steps or job.schedule.warmup_ratio)


def _with_toy_media(job: Job, rules: DiffusionRules) -> Job:
    """Two buckets, so that shapes vary between updates."""
    native, cp = rules.native, job.parallel.cp
    if not rules.size_is_fixed:
        # Every context-parallel rank needs a token of the smaller bucket too.
        rows, columns = 3, max(3, math.ceil(cp / 2))
        native = Shape(
            _TOY_FRAMES if rules.frame_step else 1, rows * rules.side_multiple, columns * rules.side_multiple
        )
    sizes = [native.size, *[f"{native.width}x{native.height - rules.side_multiple}"] * (not rules.size_is_fixed)]
    frames = sorted({native.frames, max(native.frames - (rules.frame_step or 0), 1)})
    cleared = dict.fromkeys(
        ("captions", "images", "folder", "file_key", "resolutions", "aspect_ratios", "llama_tokens")
    )
    prompts = job.sample.prompts[:2]
    return job.with_values(
        data=cleared
        | {
            "sizes": sizes,
            "frames": frames,
            "fps": "source",
            "skip_frames": 0,
            "short_clips": "pad",
            "repeats": 1,
            "last_batch": "fill",  # So that the few updates meet every bucket.
            "caption_tokens": max(TOY_CAPTION_TOKENS, cp),
        },
        sample={
            "prompts": prompts,
            "images": [_GENERATED] * len(prompts) * rules.needs_image,
            "size": None,
            "frames": None,
            "steps": 2,
        },
        eval={"noise_levels": job.eval.noise_levels[:2]},
    )


def _toy_model(file: JobFile) -> tuple[Model, DiffusionRules | None]:
    job, parallel = file.job, file.job.parallel
    real = resolve_model_offline(file)
    # A rehearsal that passed would otherwise vouch for a layout that the real model cannot take.
    if problems := list(model_problems(job, real.sizes if real else None)):
        raise InputError("\n".join(problems))
    if real is None and job.model.family is None:
        raise InputError(
            f"a rehearsal downloads nothing, and the config of {job.model.source} is not on this machine. "
            "Name its family with --set model.family=NAME."
        )
    family = real.family if real else family_spec(str(job.model.family))
    layers = max(_LAYERS, parallel.pp * parallel.virtual_stages)
    config = family.toy(real.config if real else job.model.config, layers, math.lcm(_HEADS, parallel.tp))
    frozen = family.components if isinstance(family, DiffusionSpec) else []
    components = {name: RANDOM for name in frozen if name not in (TRANSFORMER, SCHEDULER)}
    model = Model(family=family.name, init="random", config=dict(config), components=components)
    return model, family.sizes(family.merge({}, config)).diffusion
