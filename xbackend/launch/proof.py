"""Has a job's layout proved on a toy-sized copy of its model, before the first update.

The general family trains models that no test names. So CPU workers train a toy-sized copy with the job's engine and
axes, each at degree 2, and compare its losses and gradients with the stock model's. A pass is remembered in the user's
cache, until the toy, the layout or a library changes.
"""

import contextlib
import json
import re
import signal
from typing import NamedTuple

from filelock import FileLock

from xbackend.data.cache import cache_key
from xbackend.errors import InputError, RankError, RunError
from xbackend.files.digests import user_cache
from xbackend.job.engine import choose_engine
from xbackend.job.engine_spec import engine_spec
from xbackend.job.layout_problems import describe_possible_axes, list_possible_axes, list_used_axes
from xbackend.job.model import ResolvedModel
from xbackend.job.rehearsal_model import build_toy_lora
from xbackend.job.schema import Job
from xbackend.launch.workers import RankLost, run_workers
from xbackend.libraries.versions import list_library_versions
from xbackend.messages import collected_notes, note
from xbackend.spec.family import Config
from xbackend.spec.registry import is_built_in

#: This function loads torch, so it is imported only where it runs.
PROOF_WORKER = "xbackend.training.proof:compare_with_stock"
_TIMEOUT_SECONDS = 300
_SEQUENCE_LENGTH = 16
#: Buckets this small are gathered and reduced one by one, as a large model's are.
_BUCKET_ELEMENTS = 2000


class Toy(NamedTuple):
    """A toy-sized model."""

    family: str
    config: Config


def require_proof(job: Job, model: ResolvedModel) -> None:
    """Raise InputError unless the job's layout trains a toy-sized copy of the model as the stock code does."""
    config = model.family.toy_for_proof(model.config)
    if config is None:
        return
    toy = Toy(model.family.name, config)
    axes = list_used_axes(job.parallel)
    toy_job = make_proof_job(job, axes)

    key = cache_key(json.dumps(toy, sort_keys=True), toy_job.model_dump_json(), list_library_versions())
    record = user_cache() / "proofs" / key
    with contextlib.ExitStack() as stack:
        # Under a launcher every rank gets here, and one of them is enough. Without a cache, each proves it anew.
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(record.with_suffix(".lock")))
        if record.exists():
            return

        note(f"comparing a toy-sized {config['model_type']} with the stock model, once for this layout")
        failure = find_failure(toy, toy_job)
        if failure:
            raise InputError(_explain_failure(failure, toy, job, list_possible_axes(model.sizes)))
        with contextlib.suppress(OSError):
            record.touch()


def make_proof_job(job: Job, axes: list[str], *, keeps_engine: bool = True) -> Job:
    """Return a small job that has `axes` at degree 2, and is otherwise laid out as `job` is."""
    parallel = {axis: 2 for axis in axes if axis != "sequence_parallel"}
    if "sequence_parallel" in axes:
        parallel |= {"sequence_parallel": True, "tp": 2}
    if "pp" in axes:
        parallel["virtual_stages"] = min(job.parallel.virtual_stages, 2)
    replicas = 2 if job.dp > 1 or "ep" in axes else 1
    devices = replicas * parallel.get("tp", 1) * parallel.get("pp", 1) * parallel.get("cp", 1)

    # A plug-in's engine may not run on a CPU.
    keeps_engine = keeps_engine and is_built_in(engine_spec(job.parallel.engine).runtime)
    layout = {"engine": job.parallel.engine, "zero": job.parallel.zero} if keeps_engine else {}
    lora = build_toy_lora(job.lora)
    tables = {
        "data": {"seq_len": _SEQUENCE_LENGTH},
        "train": {"steps": 2, "micro_batch_size": 2, "global_batch_size": 4 * replicas, "precision": "fp32"},
        "parallel": parallel | layout,
        "memory": {"recompute": job.memory.recompute},
        "cluster": {"devices_per_node": devices},
        "backend": {"threads": 1},
        # The stock model has no loss per sequence to compare a balancing loss with.
        "moe": {"balance_weight": 0.0},
        "lora": lora and {"rank": 4, "targets": lora.targets},
    }
    with collected_notes():
        proof_job = choose_engine(Job.model_validate({name: table for name, table in tables.items() if table}))
    if proof_job.parallel.engine == "megatron":
        return proof_job.with_values(parallel={"bucket_elements": _BUCKET_ELEMENTS})
    return proof_job


def find_failure(toy: Toy, toy_job: Job) -> str | None:
    """Train the toy, and return a clause that says how that differs from the stock model, or None if it does not."""
    try:
        failures = run_workers(toy_job.world_size, PROOF_WORKER, toy_job, *toy, timeout=_TIMEOUT_SECONDS)
    except (InputError, RunError) as error:
        if _is_fault_of_machine(error):
            raise InputError(
                f"the comparison of a toy-sized model with the stock one, on {toy_job.world_size} CPU processes, did "
                f"not finish: {str(error).rstrip('.')}. Check this machine's free memory and load, and try again."
            ) from None
        return f"it fails with {_find_cause(str(error))}"
    return next(filter(None, failures), None)


def _is_fault_of_machine(error: Exception) -> bool:
    """Return whether the workers were killed or ran out of time. Collectives that do not match abort a worker."""
    if isinstance(error, RankLost):
        return error.status != -signal.SIGABRT
    return isinstance(error, RunError) and not isinstance(error, RankError)


def _find_cause(message: str) -> str:
    """Return the line of a traceback that names the last exception, or the first line of any other message."""
    lines: list[str] = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", message, flags=re.MULTILINE)
    return (lines or message.splitlines()[:1])[-1].rstrip(".")


def _explain_failure(failure: str, toy: Toy, job: Job, candidates: list[str]) -> str:
    """Try each axis alone, and return a message that names those which the model can take."""
    model_type = toy.config["model_type"]
    used = list_used_axes(job.parallel)
    base_failure = find_failure(toy, make_proof_job(job, [])) if used else failure
    if base_failure:
        return (
            f"a toy-sized copy of this {model_type} model does not train as the stock model does on the "
            f"{job.parallel.engine} engine with parallel.zero = {job.parallel.zero}: {base_failure}. "
            "Try another engine."
        )

    note("that layout differs from the stock model: trying each axis alone")
    possible = []
    for axis in candidates:
        if find_failure(toy, make_proof_job(job, [axis], keeps_engine=axis in used)) is None:
            possible.append(axis)

    refused = [f"parallel.{axis}" for axis in used if axis not in possible]
    subject = " or ".join(refused) or " with ".join(f"parallel.{axis}" for axis in used)
    return (
        f"the model cannot take {subject}: in that layout, a toy-sized copy does not train as the stock model does "
        f"({failure}). {describe_possible_axes(possible)}"
    )
