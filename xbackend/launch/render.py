"""From a job to a launch script. It needs no torch, no hardware and no data."""

import itertools
import re
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from xbackend.errors import InputError, suggest
from xbackend.job.checks import note_layout_problems, require_settled, settle_layout
from xbackend.job.file import JobFile, dump_job
from xbackend.job.model import resolve_model_offline
from xbackend.job.rehearsal import rehearsal
from xbackend.job.schema import Job
from xbackend.launch.environment import SEARCH_PATHS, job_request, plan_environment
from xbackend.launch.fitting import with_chosen_layout
from xbackend.launch.templates import blaming_templates, launcher_names, open_templates
from xbackend.messages import note
from xbackend.rundir.carried import with_carried_settings
from xbackend.secrets import is_secret
from xbackend.spec.backend import BackendSpec


@dataclass(frozen=True)
class Options:
    launcher: str | None = None
    templates: Path | None = None
    emulate: bool = False
    rehearse: bool = False
    #: These two as typed, which a rehearsal obeys where it ignores the job's keys.
    devices: int | None = None
    output: str | None = None


def render(file: JobFile, spec: BackendSpec, options: Options) -> str:
    templates, launcher = open_templates(options.templates, spec.templates), options.launcher
    if launcher is not None and launcher not in launcher_names(templates):
        raise InputError(f"unknown launcher {launcher!r}. {suggest(launcher, launcher_names(templates))}")
    if not options.rehearse:
        # Most scripts leave the batch to their workers, which find the run's. These two kinds state it.
        states_batch = launcher == "torchrun-elastic" or bool(file.job.automatic)
        file, carried = with_carried_settings(file, with_batch=states_batch)
        file = replace(file, kept=frozenset(carried.defaults))
    file = with_chosen_layout(file, spec, is_toy=options.rehearse or options.emulate)
    if options.rehearse:
        if options.devices is None:
            note_layout_problems(file.job)
        file = rehearsal(file, options.devices)
    job = _for_launcher(replace(file, job=_settled(file, spec)), launcher)
    context = _context(replace(file, job=job), file.job, spec, options)
    with blaming_templates(options.templates or spec.templates):
        names = [launcher] if launcher else spec.launchers
        launchers = {name: templates.get_template(f"launchers/{name}.j2").make_module(context) for name in names}
        if lacking := [name for name, macros in launchers.items() if not hasattr(macros, "launch")]:
            raise InputError(f"{options.templates}/launchers/{lacking[0]}.j2 has no macro `launch`. Add it.")
        script = templates.get_template(spec.template).render(context, launchers=launchers)
        return str(getattr(launchers[names[0]], "around", str)(script))


def _settled(file: JobFile, spec: BackendSpec) -> Job:
    job = file.job
    require_settled(job, only="model.family")
    model = resolve_model_offline(file)
    if model is None:
        note(f"the config of {job.model.source} is not on this machine: its sizes are checked when the job starts")
    for key in filter(job.unsettled.get, job.unsettled):
        note(f"the script will refuse to train until it is passed a --set that settles {key}: {job.unsettled[key]}")
    if job.data.path is None and "data.path" not in job.unsettled:
        note("the job has no data.path: pass it to the script, as --set data.path=PATH")
    visible = job.backend.visible_devices if spec.is_accelerator else None
    job = settle_layout(job, model.sizes if model else None, len(visible) if visible else None)
    if file.job.cluster.devices_per_node is None:
        note(f"the job gives no device count: rendering for {job.cluster.devices_per_node} per node (see --devices)")
    return job


def _for_launcher(file: JobFile, launcher: str | None) -> Job:
    job, cluster = file.job, file.job.cluster
    if launcher in ("slurm", "kubernetes") and job.backend.visible_devices:
        note(f"dropped backend.visible_devices: under {launcher}, a node sees the devices that were booked")
        job = job.with_values(backend={"visible_devices": None})
    if launcher == "torchrun-elastic":
        _check_node_counts(job)
    elif stated := [key for key in ("min_nodes", "max_restarts") if getattr(cluster, key)]:
        note(f"cluster.{stated[0]} has no effect without --launcher torchrun-elastic")
    if launcher == "kubernetes" and cluster.volume_claim is None:
        note("the job has no cluster.volume_claim: the pods see only their image, and the run's folder ends with them")
    elif launcher == "kubernetes" and not file.path(file.output).is_relative_to(file.root):
        note(
            f"the run's folder is outside {file.root}, where cluster.volume_claim is mounted, so it ends with the pods"
        )
    if launcher == "kubernetes" and cluster.image is None:
        job = job.with_values(cluster={"image": f"xbackend:{version('xbackend')}"})
        note(f"the job has no cluster.image: naming {job.cluster.image}, which you must build")
    return job


def _check_node_counts(job: Job) -> None:
    """An elastic run keeps its global batch, whichever nodes it has."""
    if (job.cluster.min_nodes or 0) > job.cluster.nodes:
        raise InputError(f"cluster.min_nodes is above cluster.nodes, which is {job.cluster.nodes}. Lower it.")
    if not job.checkpoint.resume:
        raise InputError("a restart would begin again, since checkpoint.resume is false. Leave that key out.")
    for nodes in range(job.cluster.min_nodes or job.cluster.nodes, job.cluster.nodes):
        try:
            settle_layout(job.with_values(cluster={"nodes": nodes}), None, warn=False)
        except InputError as error:
            raise InputError(f"cluster.min_nodes allows {nodes} node(s), but then {error}") from None


def _with_stated_batch(job: Job, stated: Job) -> Job:
    """A batch that the user left open stays open, so that a resume on other devices keeps its run's."""
    batch = {"global_batch_size": stated.train.global_batch_size, "accumulation_steps": stated.train.accumulation_steps}
    return job.with_values(train=batch)


def _context(file: JobFile, stated: Job, spec: BackendSpec, options: Options) -> dict[str, Any]:
    """docs/launching.md lists these for users' templates. `stated` is the job before its layout was settled."""
    secrets = [name for name, value in file.job.env.items() if value and is_secret(name, value)]
    variables = {name: value for name, value in file.job.env.items() if name not in secrets}
    job = file.job.model_copy(update={"env": variables})
    if secrets:
        note(f"the script holds no secret: {', '.join(secrets)} must be set where it runs")
    environment = plan_environment(spec, job_request(job))
    for text in environment.notes:
        note(text)
    # The timeout is stated, since a reader of the script looks for it and not every platform has a variable for it.
    job = job.with_values(output={"dir": None}, backend={"timeout_seconds": job.backend.timeout_seconds})
    is_elastic = options.launcher == "torchrun-elastic"  # Its batch must not follow the number of nodes.
    text = dump_job(job if is_elastic else _with_stated_batch(job, stated)).rstrip("\n")
    cluster = job.cluster
    return {
        "job": job,
        "cluster": cluster,
        "job_text": text,
        "kept": sorted(file.kept),
        "job_end": next(end for end in (f"END_OF_JOB{'_' * n}" for n in itertools.count()) if end not in text),
        "name": "-".join(["xb", *re.findall("[a-z0-9]+", file.name.lower())])[:40].rstrip("-"),
        "platform": spec.name,
        "spec": spec,
        "resource": cluster.resource or (None if options.emulate else spec.resources.get(options.launcher or "")),
        "environment": environment,
        "secrets": secrets,
        "recorded": list(job.without_secrets().env),
        "search_paths": SEARCH_PATHS,
        "root": str(file.root),
        "output": options.output if options.rehearse else file.output,
        "master_addr": cluster.master_addr or ("127.0.0.1" if cluster.nodes == 1 else None),
        "rehearse": options.rehearse,
        "flags": ["--emulate"] * options.emulate + ["--rehearse"] * options.rehearse,
    }
