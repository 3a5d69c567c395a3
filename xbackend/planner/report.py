"""Formats the output of `xb plan`, as text and as JSON.

The report compares layouts, which are choices of engine, parallel degrees, ZeRO stage, micro-batch size and recompute
mode.
"""

from collections.abc import Iterator
from dataclasses import asdict

from xbackend.hardware.table import GIB, Hardware
from xbackend.job.schema import PLANNABLE_KEYS, Job
from xbackend.job.task_spec import find_task_spec
from xbackend.planner.estimate import MEMORY_MARGIN, Estimate, Estimator
from xbackend.planner.keys import format_set_flags, get_job_value
from xbackend.planner.search import Ranking
from xbackend.spec.family import ModelSizes

_SHOWN_LAYOUTS = 5
#: For a longer pipeline, only the first stage, the last and the one with the highest peak memory are shown.
_SHOWN_STAGES = 4
#: A layout that is slower than the best by less than this share is reported as "as fast".
_NEGLIGIBLE_SLOWDOWN = 0.005
#: What the report calls each part of an update's time.
_TIME_PART_NAMES = {
    "compute": "computation",
    "recompute": "recompute",
    "tensor_parallel": "TP's collectives",
    "context_parallel": "CP's collectives",
    "expert_parallel": "EP's all-to-alls",
    "pipeline": "the pipeline",
    "data_parallel": "DP's collectives",
    "optimizer": "the optimizer",
}
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "min": 60}


def select_layouts_to_show(ranking: Ranking, everything: bool) -> list[Estimate]:
    """Return the layouts to display: all of them if `everything` is true, and otherwise the best few.

    The short list has only the best layout for each combination of TP, PP, CP, EP, recompute mode and use of
    ZeRO-3. It includes layouts that do not fit only if none fits.
    """
    if everything:
        return ranking.estimates

    candidates = ranking.estimates
    if ranking.best:
        candidates = [estimate for estimate in candidates if estimate.fits]

    best_of_each_kind: dict[object, Estimate] = {}
    for estimate in candidates:
        parallel = estimate.job.parallel
        shards_weights = parallel.zero == 3
        kind = (parallel.tp, parallel.pp, parallel.cp, parallel.ep, estimate.job.memory.recompute, shards_weights)
        best_of_each_kind.setdefault(kind, estimate)
    return list(best_of_each_kind.values())[:_SHOWN_LAYOUTS]


def describe_assumptions(job: Job, sizes: ModelSizes, estimator: Estimator) -> Iterator[str]:
    """Yield a sentence on the devices that were planned for, one on the size of an update, and one on experts."""
    hardware = estimator.hardware
    precision = job.train.precision
    attention = "unfused, with quadratic memory"
    if hardware.fuses_attention(precision):
        attention = hardware.attention_kernel
    devices = f"{job.world_size} x {hardware.name} of {hardware.memory_gib:.3g} GiB"
    yield f"{devices}, {hardware.ranks_per_node(job)} to a node, in {precision}. Attention: {attention}."

    samples = "samples" if job.global_batch_size > 1 else "sample"
    sample_size = find_task_spec(job, sizes).describe_sample(job, sizes, estimator.tokens_per_sample)
    yield f"An update has {job.global_batch_size} {samples} of {sample_size}."

    if sizes.experts:
        yield (
            "Routers are assumed to choose experts evenly. No token is dropped, so under EP a rank whose experts are "
            "chosen more often needs more memory and time."
        )


def list_plan_warnings(job: Job, estimator: Estimator) -> Iterator[str]:
    """Yield a warning for a precision that the device lacks, and for each part of the job that is not estimated."""
    if job.train.precision not in estimator.hardware.tflops:
        yield format_precision_warning(job, estimator.hardware)
    if job.sample.prompts:
        yield "the VAE's decoding of sample.prompts is not in the estimate"
    if job.memory.offload_optimizer or job.memory.offload_parameters or job.memory.swap_blocks:
        yield "the estimate does not check that the offloaded tensors fit in host memory"


def format_precision_warning(job: Job, hardware: Hardware) -> str:
    """Return the warning for a job whose precision the device lacks."""
    precision = job.train.precision
    supported = " or ".join(hardware.tflops)
    return f"{hardware.name} has no {precision}: it is slow, and attention takes quadratic memory. Use {supported}"


def format_layout_json(estimate: Estimate, ranking: Ranking, tokens_per_sample: int) -> dict[str, object]:
    """Describe one layout of `ranking` for `xb plan --json`."""
    job = estimate.job
    step_seconds = estimate.time.total
    total_seconds = job.train.steps * step_seconds if job.train.steps else None

    layout = {}
    for key in PLANNABLE_KEYS:
        _, name = key.split(".")
        layout[name] = get_job_value(job, key)

    stages = []
    for memory in estimate.memory_by_rank:
        stages.append({part: round(size) for part, size in vars(memory).items()})

    return {
        **layout,
        "dp": job.dp,
        "global_batch_size": job.global_batch_size,
        "peak_memory_bytes": round(estimate.peak_memory.total),
        "fits": estimate.fits,
        "step_seconds": step_seconds,
        "tokens_per_second": _tokens_per_second(estimate, tokens_per_sample),
        "mfu": estimate.mfu,
        "total_seconds": total_seconds,
        "stages": stages,
        "seconds": asdict(estimate.time),
        "lost_by": _explain_rank(estimate, ranking.estimates[0]),
        "set": format_set_flags(job, ranking.searched_keys),
    }


def format_ranking_text(ranking: Ranking, estimates: list[Estimate], tokens_per_sample: int) -> Iterator[str]:
    """Yield the lines of a table of `estimates`, then the first layout's details and the flags that apply it."""
    first = ranking.estimates[0]
    has_experts = "parallel.ep" in (*ranking.searched_keys, *ranking.fixed_keys)
    yield from _format_layout_table(estimates, first, tokens_per_sample, has_experts=has_experts)

    fitting_count = sum(1 for estimate in ranking.estimates if estimate.fits)
    yield f"\nLayouts that fit: {fitting_count:,}. GiB per rank of the first:"
    yield from _format_memory_table(first)

    time_parts = []
    for part, seconds in asdict(first.time).items():
        if seconds:
            time_parts.append(f"{part.replace('_', ' ')} {seconds:.3g}")
    yield f"Seconds per update: {', '.join(time_parts)}."

    yield from _format_next_steps(ranking)


def _format_layout_table(
    estimates: list[Estimate], first: Estimate, tokens_per_sample: int, *, has_experts: bool
) -> Iterator[str]:
    """Yield a heading, and a line for each layout that ends with why it lost to `first`."""
    rows = [_format_layout_cells(estimate, tokens_per_sample) for estimate in estimates]
    widths = {}
    for heading in rows[0]:
        longest_cell = max(len(row[heading]) for row in rows)
        widths[heading] = max(len(heading), longest_cell)
    if not has_experts:
        del widths["ep"]

    yield "  ".join(heading.rjust(width) for heading, width in widths.items())
    for estimate, row in zip(estimates, rows, strict=True):
        cells = [row[heading].rjust(width) for heading, width in widths.items()]
        cells.append(_explain_rank(estimate, first))
        yield "  ".join(cells).rstrip()


def _format_layout_cells(estimate: Estimate, tokens_per_sample: int) -> dict[str, str]:
    """Return the cells of one layout's line, by their column's heading."""
    job = estimate.job
    step_seconds = estimate.time.total
    return {
        "engine": str(job.parallel.engine),
        "dp": str(job.dp),
        "tp": str(job.parallel.tp),
        "pp": str(job.parallel.pp),
        "cp": str(job.parallel.cp),
        "ep": str(job.parallel.ep),
        "zero": str(job.parallel.zero),
        "sp": "yes" if job.parallel.sequence_parallel else "no",
        "micro": str(job.train.micro_batch_size),
        "recompute": job.memory.recompute,
        "GiB": f"{estimate.peak_memory.total / GIB:.1f}",
        "s/update": f"{step_seconds:.3g}",
        "tokens/s": f"{_tokens_per_second(estimate, tokens_per_sample):,.0f}",
        "MFU": f"{estimate.mfu:.0%}",
        "in all": _format_duration(job.train.steps * step_seconds) if job.train.steps else "-",
    }


def _format_memory_table(estimate: Estimate) -> Iterator[str]:
    """Yield a heading, and a line with the GiB of each part of a stage's memory."""
    stages = estimate.memory_by_rank
    shown_ranks = list(range(len(stages)))
    if len(stages) > _SHOWN_STAGES:
        shown_ranks = sorted({0, stages.index(estimate.peak_memory), len(stages) - 1})

    yield "  ".join(["stage", *asdict(estimate.peak_memory)])
    for rank in shown_ranks:
        cells = [str(rank).rjust(len("stage"))]
        for part, size in asdict(stages[rank]).items():
            cells.append(f"{size / GIB:.1f}".rjust(len(part)))
        yield "  ".join(cells)


def _format_next_steps(ranking: Ranking) -> Iterator[str]:
    """Yield the flags of the best layout, of a safer one if the best barely fits, and a hint on the fixed keys."""
    first = ranking.estimates[0]
    if first.fits:
        yield f"\nTo use it: {format_set_flags(first.job, ranking.searched_keys)}"

    if first.barely_fits:
        yield f"It has under {MEMORY_MARGIN:.0%} of the memory to spare, so it may not fit."
        best_with_margin = ranking.best_with_margin
        if best_with_margin is not None and best_with_margin is not first:
            flags = format_set_flags(best_with_margin.job, ranking.searched_keys)
            yield f"The fastest layout with more headroom: {flags}"

    fixed_keys = ranking.fixed_keys
    if fixed_keys:
        yield f"The job fixes {', '.join(fixed_keys)}. To include one in the search: --set {fixed_keys[0]}=auto"


def _tokens_per_second(estimate: Estimate, tokens_per_sample: int) -> float:
    return estimate.job.global_batch_size * tokens_per_sample / estimate.time.total


def _explain_rank(estimate: Estimate, first: Estimate) -> str:
    """Explain why a layout ranks below `first`, as in "3.2 GiB too much" or "12% slower: recompute".

    The result is empty for `first` itself, if it fits.
    """
    if not estimate.fits:
        excess_bytes = estimate.peak_memory.total - estimate.capacity_bytes
        return f"{excess_bytes / GIB:.1f} GiB too much"
    if estimate is first:
        return ""

    slowdown = estimate.time.total / first.time.total - 1
    if slowdown < _NEGLIGIBLE_SLOWDOWN:
        return "as fast"
    worst_part = max(_TIME_PART_NAMES, key=lambda part: getattr(estimate.time, part) - getattr(first.time, part))
    return f"{slowdown:.0%} slower: {_TIME_PART_NAMES[worst_part]}"


def _format_duration(seconds: float) -> str:
    """Format a time in the largest unit of which it has at least two."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:,.1f} s"
