"""`xb render`: turn a job into a self-contained launch script. This needs no torch, no hardware and no data.

The script is generated from Jinja templates. It embeds the job's TOML, exports the platform's environment variables,
and starts `xb train` through a launcher such as torchrun, Slurm or Kubernetes.
"""

import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from xbackend.errors import InputError, suggest
from xbackend.job.checks import require_no_unsettled_keys, resolve_layout, warn_if_real_layout_is_invalid
from xbackend.job.file import JobFile
from xbackend.job.model import resolve_model_offline
from xbackend.job.rehearsal import build_rehearsal_job
from xbackend.job.schema import Job
from xbackend.job.toml_writing import dump_job
from xbackend.launch.environment import SEARCH_PATHS, job_request, plan_environment
from xbackend.launch.fitting import resolve_auto_keys
from xbackend.launch.options import LaunchOptions
from xbackend.launch.templates import launcher_names, open_templates, template_errors_as_input_errors
from xbackend.messages import note
from xbackend.rundir.inherited import with_inherited_settings
from xbackend.secrets import is_secret
from xbackend.spec.backend import BackendSpec

_ELASTIC = "torchrun-elastic"
#: The longest job name for a scheduler. It leaves room for the suffixes that Kubernetes adds to pod names.
_MAX_NAME_LENGTH = 40


def render(file: JobFile, options: LaunchOptions, *, launcher: str | None, own_templates: Path | None) -> str:
    """Return the job as a script for `launcher`, or by default for the platform's own launchers.

    `own_templates` is a folder of the user's templates, which override built-in ones of the same names.
    """
    platform = options.platform
    templates = open_templates(own_templates, platform.templates)
    if launcher is not None and launcher not in launcher_names(templates):
        raise InputError(f"unknown launcher {launcher!r}. {suggest(launcher, launcher_names(templates))}")

    file = _resolve_for_script(file, options, launcher)
    job = _resolve_layout_offline(file, platform)
    job = _adapt_to_launcher(replace(file, job=job), launcher)
    context = _template_context(file, job, options, launcher)

    names = [launcher] if launcher else platform.launchers
    with template_errors_as_input_errors(own_templates or platform.templates):
        # A launcher's template is a set of macros, which the platform's template calls.
        launchers = {name: templates.get_template(f"launchers/{name}.j2").make_module(context) for name in names}
        for name, macros in launchers.items():
            if not hasattr(macros, "launch"):
                raise InputError(f"{own_templates}/launchers/{name}.j2 has no macro `launch`. Add it.")
        script = templates.get_template(platform.template).render(context, launchers=launchers)

        # A scheduler's template puts the whole script inside a batch file or a manifest.
        wrap_script = getattr(launchers[names[0]], "around", None)
        if wrap_script is None:
            return script
        return str(wrap_script(script))


def _resolve_for_script(file: JobFile, options: LaunchOptions, launcher: str | None) -> JobFile:
    """Return the job with its "auto" keys chosen, and shrunk to toy size for a rehearsal.

    If the job resumes a run, it also takes over the defaults that this run started with.
    """
    if not options.rehearse:
        # Usually the workers read the batch size from the checkpoint when they start. An elastic script and the
        # planner need it now.
        needs_fixed_batch = launcher == _ELASTIC or bool(file.job.auto_keys)
        file, inherited_settings = with_inherited_settings(file, with_batch=needs_fixed_batch)
        file = replace(file, inherited_default_keys=frozenset(inherited_settings.defaults))

    file = resolve_auto_keys(file, options.platform, is_toy=options.is_toy)

    if options.rehearse:
        if options.devices is None:
            warn_if_real_layout_is_invalid(file.job)
        file = build_rehearsal_job(file, options.devices)
    return file


def _resolve_layout_offline(file: JobFile, platform: BackendSpec) -> Job:
    """Return the job with its engine, devices and batch size filled in, using only files on this machine.

    This prints a note for each thing that can be checked only at launch.
    """
    job = file.job
    require_no_unsettled_keys(job, only="model.family")
    model = resolve_model_offline(file)
    if model is None:
        note(f"the config of {job.model.source} is not on this machine: its sizes are checked when the job starts")
    for key in job.unsettled_keys:
        note(f"the script will refuse to train until it is passed a --set that settles {key}: {job.unsettled[key]}")
    if job.data.path is None and "data.path" not in job.unsettled:
        note("the job has no data.path: pass it to the script, as --set data.path=PATH")

    available = None
    if platform.is_accelerator and job.backend.visible_devices:
        available = len(job.backend.visible_devices)
    resolved = resolve_layout(job, model.sizes if model else None, available)
    if job.cluster.devices_per_node is None:
        devices = resolved.cluster.devices_per_node
        note(f"the job gives no device count: rendering for {devices} per node (see --devices)")
    return resolved


def _adapt_to_launcher(file: JobFile, launcher: str | None) -> Job:
    """Return the job without the keys that `launcher` cannot apply, and with those that it needs.

    This also prints a note for each key that has no effect under the launcher.
    """
    job = file.job
    if launcher in ("slurm", "kubernetes") and job.backend.visible_devices:
        note(f"dropped backend.visible_devices: under {launcher}, a node sees the devices that were booked")
        job = job.with_values(backend={"visible_devices": None})

    if launcher == _ELASTIC:
        _require_elastic_compatible(job)
    elif job.cluster.min_nodes:
        note(f"cluster.min_nodes has no effect without --launcher {_ELASTIC}")
    elif job.cluster.max_restarts:
        note(f"cluster.max_restarts has no effect without --launcher {_ELASTIC}")

    if launcher == "kubernetes":
        _warn_if_output_is_not_persistent(file)
        if job.cluster.image is None:
            job = job.with_values(cluster={"image": f"xbackend:{version('xbackend')}"})
            note(f"the job has no cluster.image: naming {job.cluster.image}, which you must build")
    return job


def _warn_if_output_is_not_persistent(file: JobFile) -> None:
    """Print a note if a Kubernetes job writes outside its volume, so that its output is deleted with its pods."""
    if file.job.cluster.volume_claim is None:
        note("the job has no cluster.volume_claim: the pods see only their image, and the run's folder ends with them")
    elif not file.path(file.output).is_relative_to(file.root):
        note(
            f"the run's folder is outside {file.root}, where cluster.volume_claim is mounted, so it ends with the pods"
        )


def _require_elastic_compatible(job: Job) -> None:
    """Raise InputError if the job cannot run under the elastic launcher.

    It must resume after a restart, and its layout and global batch size must work on every number of nodes from
    `cluster.min_nodes` to `cluster.nodes`.
    """
    cluster = job.cluster
    fewest_nodes = cluster.min_nodes or cluster.nodes
    if fewest_nodes > cluster.nodes:
        raise InputError(f"cluster.min_nodes is above cluster.nodes, which is {cluster.nodes}. Lower it.")
    if not job.checkpoint.resume:
        raise InputError("a restart would start over, since checkpoint.resume is false. Leave that key out.")

    for nodes in range(fewest_nodes, cluster.nodes):
        try:
            resolve_layout(job.with_values(cluster={"nodes": nodes}), None, warn=False)
        except InputError as error:
            raise InputError(f"cluster.min_nodes allows {nodes} node(s), but then {error}") from None


def _template_context(file: JobFile, job: Job, options: LaunchOptions, launcher: str | None) -> dict[str, object]:
    """Return the values that templates see, which docs/launching.md lists.

    `job` has its layout filled in, and `file.job` is the job before that.
    """
    platform = options.platform
    secrets = [name for name, value in job.env.items() if value and is_secret(name, value)]
    if secrets:
        note(f"secrets are left out of the script: {', '.join(secrets)} must be set where it runs")
    job = job.model_copy(update={"env": {name: value for name, value in job.env.items() if name not in secrets}})

    environment = plan_environment(platform, job_request(job))
    for text in environment.notes:
        note(text)

    # Always write the timeout into the script, since not every platform has a variable that would show it.
    job = job.with_values(output={"dir": None}, backend={"timeout_seconds": job.backend.timeout_seconds})
    job_text = _dump_embedded_job(job, user_job=file.job, launcher=launcher)

    resource = job.cluster.resource
    if resource is None and not options.emulate:
        resource = platform.resources.get(launcher or "")
    master_addr = job.cluster.master_addr
    if master_addr is None and job.cluster.nodes == 1:
        master_addr = "127.0.0.1"

    flags = []
    if options.emulate:
        flags.append("--emulate")
    if options.rehearse:
        flags.append("--rehearse")

    return {
        "job": job,
        "cluster": job.cluster,
        "job_text": job_text,
        "kept": sorted(file.inherited_default_keys),
        "job_end": _heredoc_delimiter(job_text),
        "name": _scheduler_name(file.name),
        "platform": platform.name,
        "spec": platform,
        "resource": resource,
        "environment": environment,
        "secrets": secrets,
        "recorded": list(job.without_secrets().env),
        "search_paths": SEARCH_PATHS,
        "root": str(file.root),
        "output": options.output if options.rehearse else file.output,
        "master_addr": master_addr,
        "rehearse": options.rehearse,
        "flags": flags,
    }


def _dump_embedded_job(job: Job, *, user_job: Job, launcher: str | None) -> str:
    """Return the TOML that the script embeds. `user_job` is `job` before its layout was filled in.

    If the user set no global batch size, the script sets none either, so that a resume on a different number of devices
    keeps the run's own. An elastic script always sets it, so that it does not change with the number of nodes.
    """
    if launcher != _ELASTIC:
        train = user_job.train
        job = job.with_values(
            train={"global_batch_size": train.global_batch_size, "accumulation_steps": train.accumulation_steps}
        )
    return dump_job(job).rstrip("\n")


def _heredoc_delimiter(text: str) -> str:
    """Return a word that does not occur in `text`, so that nothing in the job can end its here-document early."""
    delimiter = "END_OF_JOB"
    while delimiter in text:
        delimiter += "_"
    return delimiter


def _scheduler_name(job_name: str) -> str:
    """Return a job name that both Slurm and Kubernetes accept. For example, "My_Job" gives "xb-my-job"."""
    words = re.findall("[a-z0-9]+", job_name.lower())
    return "-".join(["xb", *words])[:_MAX_NAME_LENGTH].rstrip("-")
