"""What would make a job fit, each found by planning the changed job."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from xbackend.errors import InputError
from xbackend.hardware.table import GIB
from xbackend.job.checks import with_global_batch
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import CHOICES, Job, Lora
from xbackend.planner.estimate import Estimate, Estimator
from xbackend.planner.search import rank_layouts, value_of

_MOST_DOUBLINGS = 7
_LORA_RANK = 32


def set_flags(job: Job, keys: Collection[str]) -> str:
    """Those that give a job this one's layout and global batch."""
    keys = [*(key for key in CHOICES if key in keys), "train.global_batch_size"]
    return " ".join(f"--set {key}={str(value_of(job, key)).lower()}" for key in keys)


def what_would_fit(
    file: JobFile, model: ResolvedModel, estimator: Estimator, open_keys: Collection[str]
) -> Iterator[str]:
    job, hardware = with_global_batch(file.job), estimator.hardware

    def attempt(what: str, flags: str, changed: Job, own: Estimator = estimator) -> Iterator[str]:
        # The last resort of every remedy, which makes the search short.
        keys = [key for key in CHOICES if key != "memory.recompute"]
        try:
            best = rank_layouts(changed.with_values(memory={"recompute": "full"}), model, own, keys).best
        except InputError:
            return
        if best:
            moved = [key for key in CHOICES if key not in open_keys and value_of(best.job, key) != value_of(job, key)]
            also = f", with another {' and '.join(moved)}" if flags and moved else ""
            yield f"{what}{also}, at {_summary(best)}: {flags} {set_flags(best.job, CHOICES)}".replace(":  ", ": ")

    if {*open_keys} < {*CHOICES}:
        yield from attempt("Another layout than the job fixes", "", job)
    for nodes, devices in _larger_clusters(job, hardware.devices_per_node):
        larger = job.with_values(cluster={"nodes": nodes, "devices_per_node": devices})
        if found := list(
            attempt(f"{nodes * devices} devices", f"--devices {devices} --set cluster.nodes={nodes}", larger)
        ):
            yield from found
            break
    if hardware.is_memory_shared:
        return
    if job.lora is None:
        offloaded = job.with_values(memory={"offload_optimizer": True})
        yield from attempt(
            "The optimizer on the host, which needs 16 bytes a weight", "--set memory.offload_optimizer=true", offloaded
        )
        adapted = job.model_copy(update={"lora": Lora(rank=_LORA_RANK)})
        with_lora = Estimator(adapted, replace(model, lora=resolve_lora(replace(file, job=adapted))), hardware)
        yield from attempt("LoRA", f"--set lora.rank={_LORA_RANK}", adapted, with_lora)
    else:
        swapped = job.with_values(memory={"swap_blocks": model.sizes.layers})
        yield from attempt("Frozen blocks on the host", f"--set memory.swap_blocks={model.sizes.layers}", swapped)


def _larger_clusters(job: Job, most_per_node: int) -> Iterator[tuple[int, int]]:
    nodes, devices = job.cluster.nodes, job.world_size // job.cluster.nodes
    for _ in range(_MOST_DOUBLINGS):
        nodes, devices = (nodes, 2 * devices) if 2 * devices <= most_per_node else (2 * nodes, devices)
        yield nodes, devices


def _summary(estimate: Estimate) -> str:
    return f"{estimate.fullest.total / GIB:.1f} GiB and {estimate.time.total:.3g} s per update"
