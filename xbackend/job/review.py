"""The findings that a job's own keys give, with no data or weights read, and the report that gathers them."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from xbackend.errors import InputError
from xbackend.job.checks import settle_layout
from xbackend.job.file import JobFile
from xbackend.job.findings import Finding, Place, Severity, in_order
from xbackend.job.schema import Job
from xbackend.job.warnings import job_warnings, long_intervals
from xbackend.messages import collected_notes
from xbackend.spec.backend import BackendSpec, Request
from xbackend.spec.family import ModelSizes
from xbackend.spec.intents import Intents

#: A dotted key, and not a file's name such as `train.csv`.
_KEY = re.compile(r"(?<![\w/.-])[a-z]+\.(?!(?:csv|tsv|jsonl?|txt|parquet|arrow|bin|idx|zip)\b)[a-z_0-9.]*\w")


@dataclass
class CheckReport:
    findings: list[Finding] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    buckets: list[dict[str, object]] = field(default_factory=list)
    #: For images and videos: what becomes of each file.
    media: list[dict[str, object]] = field(default_factory=list)
    #: For text: the files of each path that are read and left out, and the samples that were asked for.
    corpora: list[dict[str, object]] = field(default_factory=list)
    samples: list[dict[str, object]] = field(default_factory=list)
    #: The job that is being checked.
    file: JobFile | None = None
    #: How many samples to show, as the model will see them.
    show: int = 0

    def add(self, severity: Severity, messages: str) -> None:
        """Each line is placed by the file that it starts with, or by the first key that it names."""
        for message in messages.split("\n"):
            keys = _KEY.findall(message) if self.file else []
            places = (self.file.place_of(key) for key in keys if self.file)
            stated = re.match(r"(\S+\.(?:toml|sh)):(\d+): ", message)
            place = Place(stated[1], int(stated[2])) if stated else next(filter(None, places), None)
            self.findings.append(Finding(severity, message.removeprefix(stated[0] if stated else ""), place))

    @contextlib.contextmanager
    def step(self, *, notes_are_warnings: bool = False) -> Iterator[None]:
        """Run one step of a check. Its notes and its InputError become findings, and the check goes on."""
        with collected_notes() as notes:
            try:
                yield
            except InputError as error:
                self.add("error", str(error))
        for text in notes:
            if notes_are_warnings:
                self.add("warning", text.removeprefix("warning: "))
            else:
                self.add("note", text)

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in in_order(self.findings))

    def lines(self) -> list[str]:
        listed = [line for finding in in_order(self.findings) for line in finding.lines()]
        return [*self.summary, *listed, f"{self.count('error')} error(s), {self.count('warning')} warning(s)"]


def review_layout(file: JobFile, sizes: ModelSizes | None, report: CheckReport) -> Job | None:
    """Returns the settled job, if it has a layout that can run."""
    job, report.file = None, file
    with report.step():
        job = settle_layout(file.job, sizes, warn=False)
    for text in (*job_warnings(job or file.job, sizes), *long_intervals(file.job)):
        report.add("warning", text)
    if job and file.job.cluster.devices_per_node:
        batch = f"{job.train.micro_batch_size} per micro-batch x {job.micro_batches} micro-batches x dp {job.dp}"
        report.summary.append(
            f"{job.world_size} device(s), {job.parallel.engine}: {batch} = {job.global_batch_size} samples per update"
        )
    return job


def review_platform(job: Job, spec: BackendSpec, report: CheckReport) -> None:
    """What becomes of each intent there, and what the platform may be unable to do."""
    with report.step():
        usual = spec.environment(Request(Intents())).variables
        for text in spec.environment(Request(job.backend, job.env)).notes:
            report.add("note", f"on {spec.name}, {text}")
        for key, value in job.backend.model_dump(exclude_unset=True).items():
            made = spec.environment(Request(Intents().model_copy(update={key: value}))).variables
            if changed := [f"{name}={text}" for name, text in made.items() if usual.get(name) != text]:
                report.add("note", f"on {spec.name}, backend.{key} is translated to {', '.join(changed)}")
    used = {
        "memory.frozen_dtype": job.memory.frozen_dtype,
        "memory.text_encoder_4bit": job.memory.text_encoder_4bit,
        "optimizer.name": "8bit" in job.optimizer.name,
    }
    for key in filter(used.get, used):
        caveat = spec.caveats.get(key)
        report.add("warning" if caveat else "note", f"on {spec.name}, {key} {caveat or 'is kept as it is'}")


def unsettled(file: JobFile, findings: dict[str, Finding]) -> list[Finding]:
    """What still stops the job, as the import found it or else as its file states it."""
    return [
        findings.get(key) or replace(Finding("error", str(reason)), place=file.place_of(f"unsettled.{key}"))
        for key, reason in file.job.unsettled.items()
        if reason
    ]
