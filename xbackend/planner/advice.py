"""Suggests changes, such as more devices, offloading or LoRA, for a job that does not fit in memory.

Each change is checked by searching the changed job's parallel layouts, and is suggested only if one of them fits.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from xbackend.errors import InputError
from xbackend.hardware.table import GIB, Hardware
from xbackend.job.checks import with_global_batch
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job, Lora
from xbackend.planner.estimate import Estimate, Estimator
from xbackend.planner.keys import format_set_flags, get_job_value, list_layout_keys
from xbackend.planner.search import rank_layouts

_MAX_CLUSTER_DOUBLINGS = 7
_SUGGESTED_LORA_RANK = 32


@dataclass(frozen=True, kw_only=True)
class _Remedy:
    """A change to a job that may make it fit in memory."""

    title: str
    #: The command-line flags that make the change. Empty if the remedy is only to choose another parallel layout.
    flags: str
    changed_job: Job
    estimator: Estimator


def suggest_remedies(
    file: JobFile, model: ResolvedModel, estimator: Estimator, searched_keys: Collection[str]
) -> Iterator[str]:
    """Yield a line for each remedy that makes the job fit, with its estimate and the flags that apply it.

    `searched_keys` are the job keys that the failed search was free to change. A remedy may also change the others.
    """
    job = with_global_batch(file.job)
    layout_keys = list_layout_keys(model.sizes)
    fixed_keys = [key for key in layout_keys if key not in searched_keys]

    # The variants of a remedy are ordered by cost, such as 2, 4, 8 devices. Only the first that fits is shown.
    for variants in _list_remedies(replace(file, job=job), model, estimator, has_fixed_keys=bool(fixed_keys)):
        for remedy in variants:
            best = _find_best_layout(remedy, model)
            if best is not None:
                changed_keys = [key for key in fixed_keys if get_job_value(best.job, key) != get_job_value(job, key)]
                yield _format_remedy(remedy, best, layout_keys=layout_keys, changed_keys=changed_keys)
                break


def _list_remedies(
    file: JobFile, model: ResolvedModel, estimator: Estimator, *, has_fixed_keys: bool
) -> Iterator[list[_Remedy]]:
    """Yield the variants of each kind of remedy that applies to the job."""
    job = file.job
    if has_fixed_keys:
        yield [_Remedy(title="Different parallel settings", flags="", changed_job=job, estimator=estimator)]
    yield _add_devices(job, estimator)

    if estimator.hardware.is_memory_shared:
        # The device is the host, so offloading would free nothing.
        return
    if job.lora is None:
        yield [_offload_optimizer(job, estimator)]
        if not job.model.freeze:
            yield [_add_lora(file, model, estimator.hardware)]
    else:
        yield [_swap_blocks(job, estimator, blocks=model.sizes.layers)]


def _add_devices(job: Job, estimator: Estimator) -> list[_Remedy]:
    """Return the job on twice, four times, and so on, as many devices. Nodes are filled before more are added."""
    nodes = job.cluster.nodes
    devices_per_node = job.world_size // nodes
    remedies = []
    for _ in range(_MAX_CLUSTER_DOUBLINGS):
        if 2 * devices_per_node <= estimator.hardware.devices_per_node:
            devices_per_node *= 2
        else:
            nodes *= 2
        remedy = _Remedy(
            title=f"{nodes * devices_per_node} devices",
            flags=f"--devices {devices_per_node} --set cluster.nodes={nodes}",
            changed_job=job.with_values(cluster={"nodes": nodes, "devices_per_node": devices_per_node}),
            estimator=estimator,
        )
        remedies.append(remedy)
    return remedies


def _offload_optimizer(job: Job, estimator: Estimator) -> _Remedy:
    """Return the remedy that moves the optimizer's state to host memory."""
    return _Remedy(
        title="The optimizer on the host, using 16 bytes of host memory per weight",
        flags="--set memory.offload_optimizer=true",
        changed_job=job.with_values(memory={"offload_optimizer": True}),
        estimator=estimator,
    )


def _add_lora(file: JobFile, model: ResolvedModel, hardware: Hardware) -> _Remedy:
    """Return the job with LoRA. That changes the model's layers, so the remedy has an estimator of its own."""
    lora_job = file.job.model_copy(update={"lora": Lora(rank=_SUGGESTED_LORA_RANK)})
    lora_model = replace(model, lora=resolve_lora(replace(file, job=lora_job)))
    return _Remedy(
        title="LoRA",
        flags=f"--set lora.rank={_SUGGESTED_LORA_RANK}",
        changed_job=lora_job,
        estimator=Estimator(lora_job, lora_model, hardware),
    )


def _swap_blocks(job: Job, estimator: Estimator, *, blocks: int) -> _Remedy:
    """Return the remedy that keeps the frozen weights of `blocks` transformer blocks in host memory."""
    return _Remedy(
        title="Frozen blocks on the host",
        flags=f"--set memory.swap_blocks={blocks}",
        changed_job=job.with_values(memory={"swap_blocks": blocks}),
        estimator=estimator,
    )


def _find_best_layout(remedy: _Remedy, model: ResolvedModel) -> Estimate | None:
    """Return the fastest layout of the changed job that fits, or None if none fits or none is valid."""
    # Full recompute saves the most, so only that mode is tried, which keeps the search short.
    job = remedy.changed_job.with_values(memory={"recompute": "full"})
    searched_keys = [key for key in list_layout_keys(model.sizes) if key != "memory.recompute"]
    try:
        return rank_layouts(job, model, remedy.estimator, searched_keys).best
    except InputError:
        return None


def _format_remedy(remedy: _Remedy, best: Estimate, *, layout_keys: list[str], changed_keys: list[str]) -> str:
    """Describe a remedy whose best layout differs from the job's in `changed_keys`, which the job had fixed."""
    title = remedy.title
    flags = format_set_flags(best.job, layout_keys)
    if remedy.flags:
        flags = f"{remedy.flags} {flags}"
        if changed_keys:
            title += f", with a different {' and '.join(changed_keys)}"
    return f"{title}, at {best.peak_memory.total / GIB:.1f} GiB and {best.time.total:.3g} s per update: {flags}"
