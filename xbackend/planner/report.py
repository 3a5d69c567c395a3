"""A ranking as text, and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from xbackend.hardware.table import GIB
from xbackend.job.schema import CHOICES, Job
from xbackend.job.task_spec import task_of
from xbackend.planner.advice import set_flags
from xbackend.planner.estimate import MARGIN, Estimate, Estimator
from xbackend.planner.search import Ranking, value_of
from xbackend.spec.family import ModelSizes

_SHOWN = 5
_LAYOUT_COLUMNS = ("engine", "dp", "tp", "pp", "cp", "zero", "sp", "micro", "recompute")
_LOSSES = {
    "compute": "computation",
    "recompute": "recompute",
    "tensor_parallel": "TP's collectives",
    "context_parallel": "CP's collectives",
    "pipeline": "the pipeline",
    "data_parallel": "DP's collectives",
    "optimizer": "the optimizer",
}


def shown(ranking: Ranking, everything: bool) -> list[Estimate]:
    """The best that fit, one for each set of degrees and recompute, with and without ZeRO-3. Or else the smallest."""
    if everything:
        return ranking.estimates
    kinds: dict[object, Estimate] = {}
    for estimate in (e for e in ranking.estimates if e.fits or not ranking.best):
        parallel = estimate.job.parallel
        kinds.setdefault(
            (parallel.tp, parallel.pp, parallel.cp, estimate.job.memory.recompute, parallel.zero == 3), estimate
        )
    return list(kinds.values())[:_SHOWN]


def as_json(estimate: Estimate, ranking: Ranking, tokens: int) -> dict[str, Any]:
    job, seconds = estimate.job, estimate.time.total
    return {
        **{key.partition(".")[2]: value_of(job, key) for key in CHOICES},
        "dp": job.dp,
        "global_batch_size": job.global_batch_size,
        "peak_memory_bytes": round(estimate.fullest.total),
        "fits": estimate.fits,
        "step_seconds": seconds,
        "tokens_per_second": job.global_batch_size * tokens / seconds,
        "mfu": estimate.mfu,
        "total_seconds": job.train.steps and job.train.steps * seconds,
        "stages": [{name: round(size) for name, size in asdict(stage).items()} for stage in estimate.stages],
        "seconds": asdict(estimate.time),
        "lost_by": _why(estimate, ranking.estimates[0]),
        "set": set_flags(job, ranking.open_keys),
    }


def assumptions(job: Job, sizes: ModelSizes, estimator: Estimator) -> Iterator[str]:
    hardware, precision = estimator.hardware, job.train.precision
    kernel = hardware.attention_kernel if hardware.fuses_attention(precision) else "unfused, with quadratic memory"
    devices = f"{job.world_size} x {hardware.name} of {hardware.memory_gib:.3g} GiB"
    yield f"{devices}, {hardware.ranks_per_node(job)} to a node, in {precision}. Attention: {kernel}."
    sample = task_of(job, sizes).describe_sample(job, sizes, estimator.tokens)
    yield f"An update has {job.global_batch_size} sample{'s' * (job.global_batch_size > 1)} of {sample}."


def warnings(job: Job, estimator: Estimator) -> Iterator[str]:
    hardware, precision = estimator.hardware, job.train.precision
    if precision not in hardware.tflops:
        others = " or ".join(hardware.tflops)
        yield f"{hardware.name} has no {precision}: it is slow, and attention takes quadratic memory. Use {others}"
    if job.sample.prompts:
        yield "the VAE's decoding of sample.prompts is not in the estimate"
    if job.memory.offload_optimizer or job.memory.swap_blocks:
        yield "the host's memory, which takes what is offloaded, is not checked"


def as_text(ranking: Ranking, estimates: list[Estimate], tokens: int) -> Iterator[str]:
    first = ranking.estimates[0]
    rows = [[*_LAYOUT_COLUMNS, "GiB", "s/update", "tokens/s", "MFU", "in all", ""]]
    for estimate in estimates:
        job, parallel, seconds = estimate.job, estimate.job.parallel, estimate.time.total
        layout = (parallel.engine, job.dp, parallel.tp, parallel.pp, parallel.cp, parallel.zero)
        rows.append(
            [
                *map(str, (*layout, "yes" if parallel.sequence_parallel else "no", job.train.micro_batch_size)),
                job.memory.recompute,
                f"{estimate.fullest.total / GIB:.1f}",
                f"{seconds:.3g}",
                f"{job.global_batch_size * tokens / seconds:,.0f}",
                f"{estimate.mfu:.0%}",
                _duration(job.train.steps * seconds) if job.train.steps else "-",
                _why(estimate, first),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in rows)
    fitting = sum(estimate.fits for estimate in ranking.estimates)
    yield f"\n{fitting:,} of {len(ranking.estimates):,} valid layouts fit. GiB per rank of the first:"
    yield from _memory(first)
    parts = (f"{name.replace('_', ' ')} {seconds:.3g}" for name, seconds in asdict(first.time).items() if seconds)
    yield f"Its seconds: {', '.join(parts)}."
    if ranking.best:
        yield f"\nTo use it: {set_flags(first.job, ranking.open_keys)}"
    if first.is_tight:
        yield f"It has under {MARGIN:.0%} of the memory to spare, so it may not fit."
        if (safest := ranking.safest) and safest is not first:
            yield f"The fastest with more: {set_flags(safest.job, ranking.open_keys)}"
    if fixed := [key for key in CHOICES if key not in ranking.open_keys]:
        yield f"The job fixes {', '.join(fixed)}. To search one as well: --set {fixed[0]}=auto"


def _memory(estimate: Estimate) -> Iterator[str]:
    names, count = list(asdict(estimate.fullest)), len(estimate.stages)
    yield "  ".join(["stage", *names])
    for index in sorted({0, estimate.stages.index(estimate.fullest), count - 1}) if count > 4 else range(count):
        sizes = (f"{size / GIB:{len(name)}.1f}" for name, size in asdict(estimate.stages[index]).items())
        yield "  ".join([f"{index:5}", *sizes])


def _why(estimate: Estimate, first: Estimate) -> str:
    if not estimate.fits:
        return f"{(estimate.fullest.total - estimate.capacity) / GIB:.1f} GiB too much"
    if estimate is first:
        return ""
    if (slower := estimate.time.total / first.time.total - 1) < 0.005:
        return "as fast"
    cause = max(_LOSSES, key=lambda name: getattr(estimate.time, name) - getattr(first.time, name))
    return f"{slower:.0%} slower: {_LOSSES[cause]}"


def _duration(seconds: float) -> str:
    unit, size = next((pair for pair in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds / size:,.1f} {unit}"
