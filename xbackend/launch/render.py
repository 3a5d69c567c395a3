"""From a job to a launch script. It needs no torch, no hardware and no data."""

import itertools
import re
from importlib import resources

import jinja2

from xbackend.errors import InputError, suggest
from xbackend.job.checks import note_layout_problems, require_settled, settle_layout
from xbackend.job.file import JobFile, dump_job
from xbackend.job.model import resolve_model_offline
from xbackend.job.rehearsal import rehearsal
from xbackend.launch.environment import job_request, plan_environment
from xbackend.messages import note
from xbackend.spec.backend import BackendSpec

LAUNCHERS = ("torchrun", "msrun")


def render(
    file: JobFile,
    spec: BackendSpec,
    launcher: str | None = None,
    emulate: bool = False,
    rehearse: bool = False,
    devices: int | None = None,
    output: str | None = None,
) -> str:
    """`devices` and `output` are the options as typed, which a rehearsal obeys where it ignores the job's keys."""
    if launcher is not None and launcher not in LAUNCHERS:
        raise InputError(f"unknown launcher {launcher!r}. {suggest(launcher, LAUNCHERS)}")
    if rehearse:
        if devices is None:
            note_layout_problems(file.job)
        file = rehearsal(file, devices)
    require_settled(file.job, only="model.family")
    model = resolve_model_offline(file)
    if model is None:
        note(f"the config of {file.job.model.source} is not on this machine: its sizes are checked when the job starts")
    for key in (key for key, reason in file.job.unsettled.items() if reason):
        note(
            f"the script will refuse to train until it is passed a --set that settles {key}: {file.job.unsettled[key]}"
        )
    if file.job.data.path is None and "data.path" not in file.job.unsettled:
        note("the job has no data.path: pass it to the script, as --set data.path=PATH")
    visible = file.job.backend.visible_devices if spec.is_accelerator else None
    job = settle_layout(file.job, model.sizes if model else None, len(visible) if visible else None)
    if file.job.cluster.devices_per_node is None:
        note(f"the job gives no device count: rendering for {job.cluster.devices_per_node} per node (see --devices)")
    environment = plan_environment(spec, job_request(job))
    for text in environment.notes:
        note(text)
    # The timeout is stated, since a reader of the script looks for it and not every platform has a variable for it.
    job = job.with_values(output={"dir": None}, backend={"timeout_seconds": job.backend.timeout_seconds})
    text = dump_job(job).rstrip("\n")
    return (
        _templates()
        .get_template(spec.template)
        .render(
            job=job,
            job_text=text,
            job_end=next(end for end in (f"END_OF_JOB{'_' * n}" for n in itertools.count()) if end not in text),
            platform=spec.name,
            environment=environment,
            launchers=[launcher] if launcher else spec.launchers,
            root=str(file.root),
            output=output if rehearse else file.output,
            master_addr=job.cluster.master_addr or ("127.0.0.1" if job.cluster.nodes == 1 else None),
            rehearse=rehearse,
            flags=["--emulate"] * emulate + ["--rehearse"] * rehearse,
        )
    )


def quote(value: object) -> str:
    """One bash word that stands for exactly this text."""
    text = str(value)
    if re.fullmatch(r"[\w%+=:./-]+", text, re.ASCII):
        return text
    if text.isascii() and text.isprintable() and not re.search(r"""['$`\\~]""", text):
        return f"'{text}'"
    # Escapes keep a line break or a control character out of the script, and leave nothing that looks expandable.
    escaped = (chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in _bytes(text))
    return f"$'{''.join(escaped)}'"


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def comment(text: str) -> str:
    """Text that cannot leave the comment that it is put in."""
    return "".join(character if character.isprintable() else " " for character in text)


def _templates() -> jinja2.Environment:
    folder = resources.files("xbackend.templates")
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: folder.joinpath(name).read_text(encoding="utf-8")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(quote=quote, comment=comment)
    return templates
