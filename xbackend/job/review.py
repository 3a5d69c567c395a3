"""The report of `xb check`, and those of its checks that need only the job's keys, and no data or weights."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from xbackend.errors import InputError
from xbackend.job.check_records import BucketRecord, CorpusRecord, MediaRecord, SampleRecord
from xbackend.job.checks import resolve_layout
from xbackend.job.expert_problems import describe_balancing
from xbackend.job.file import JobFile
from xbackend.job.findings import Finding, Severity, SourceLocation, sort_findings
from xbackend.job.schema import Job
from xbackend.job.warnings import find_long_intervals, job_warnings
from xbackend.messages import collected_notes
from xbackend.spec.backend import BackendSpec, Request
from xbackend.spec.family import ModelSizes
from xbackend.spec.intents import Intents

#: Matches a dotted key in a message, such as `train.steps`, but not a file name such as `train.csv`.
_KEY = re.compile(
    r"(?<![\w/.-])"  # Not in the middle of a word or a path.
    r"[a-z]+\."  # The table.
    r"(?!(?:csv|tsv|jsonl?|txt|parquet|arrow|bin|idx|zip)\b)"  # Not a file extension.
    r"[a-z_0-9.]*\w"  # The key, without a full stop that ends the sentence.
)
#: Matches a file and line at the start of a message, such as "job.toml:3: " or "my jobs/run.sh:3: ".
_LEADING_LOCATION = re.compile(r"(?P<file>\S.*?\.(?:toml|sh)):(?P<line>\d+): ")


@dataclass
class CheckReport:
    """What `xb check` has found so far. Each step of the check adds to it."""

    findings: list[Finding] = field(default_factory=list)
    #: Lines about the job and its data, which are printed before the findings.
    summary: list[str] = field(default_factory=list)
    #: For images and videos: the buckets.
    buckets: list[BucketRecord] = field(default_factory=list)
    #: For images and videos: what becomes of each file.
    media: list[MediaRecord] = field(default_factory=list)
    #: For text: the files of each path that are read, and those that are left out.
    corpora: list[CorpusRecord] = field(default_factory=list)
    #: The samples that `show` asks for.
    samples: list[SampleRecord] = field(default_factory=list)
    #: The job that is being checked, in which `add` looks up the lines of keys. The caller sets it for each job.
    file: JobFile | None = None
    #: How many samples to show, as the model will see them.
    samples_to_show: int = 0

    def add(self, severity: Severity, messages: str) -> None:
        """Add one finding for each line of `messages` that is not blank.

        A line that starts with "file:line: " gets that location. Any other gets the location of the first job key that
        it mentions. Locations are recovered from the text because the same checks serve `xb train`: they see only the
        job's values, not its file, and give plain strings in an InputError or a note.
        """
        for message in messages.split("\n"):
            if not message.strip():
                continue
            leading = _LEADING_LOCATION.match(message)
            if leading and _is_path(leading["file"]):
                location = SourceLocation(leading["file"], int(leading["line"]))
                self.findings.append(Finding(severity, message[leading.end() :], location))
            else:
                self.findings.append(Finding(severity, message, self._locate_first_key(message)))

    def _locate_first_key(self, message: str) -> SourceLocation | None:
        """Return the location of the first key in the message that the job's file contains."""
        if self.file is None:
            return None
        for key in _KEY.findall(message):
            location = self.file.find_key_location(key)
            if location is not None:
                return location
        return None

    @contextlib.contextmanager
    def step(self, *, notes_are_warnings: bool = False) -> Iterator[None]:
        """Run one step of the check, recording its `note()` calls and any InputError as findings.

        The InputError is suppressed, so that the following steps still run.
        """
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
        """Return the number of distinct findings of that severity."""
        return len({finding for finding in self.findings if finding.severity == severity})

    def lines(self) -> list[str]:
        """Return the report as it is printed: the summary, the findings, and their counts."""
        lines = list(self.summary)
        for finding in sort_findings(self.findings):
            lines += finding.lines()
        lines.append(f"{self.count('error')} error(s), {self.count('warning')} warning(s)")
        return lines


def _is_path(text: str) -> bool:
    """Return whether `text` is a path, not prose like "it is set in job.toml". A path with a space must exist."""
    return " " not in text or os.path.isfile(text)


def review_layout(file: JobFile, sizes: ModelSizes | None, report: CheckReport) -> Job | None:
    """Add findings about the job's layout, batch size and suspicious settings to `report`.

    Returns the job with its engine, devices and batch size filled in, or None if the layout is invalid. `sizes` is
    None for an unknown model. Set `report.file` first, so that the findings get their lines.
    """
    job = None
    with report.step():
        job = resolve_layout(file.job, sizes, warn=False)

    for warning in job_warnings(job or file.job, sizes):
        report.add("warning", warning)
    for warning in find_long_intervals(file.job):
        report.add("warning", warning)
    if job:
        for text in describe_balancing(job, sizes):
            report.add("note", text)

    if job and file.job.cluster.devices_per_node:
        batch = f"{job.train.micro_batch_size} per micro-batch x {job.micro_batches} micro-batches x dp {job.dp}"
        report.summary.append(
            f"{job.world_size} device(s), {job.parallel.engine}: {batch} = {job.global_batch_size} samples per update"
        )
    return job


def review_platform(job: Job, spec: BackendSpec, report: CheckReport) -> None:
    """Add findings on how the platform applies `[backend]`, and on features whose kernels it may not have."""
    with report.step():
        _review_backend_table(job, spec, report)

    for key in _keys_that_need_special_kernels(job):
        caveat = spec.caveats.get(key)
        if caveat:
            report.add("warning", f"on {spec.name}, {key} {caveat}")
        else:
            report.add("note", f"on {spec.name}, {key} is kept as it is")


def _review_backend_table(job: Job, spec: BackendSpec, report: CheckReport) -> None:
    """Add notes on the `[backend]` keys that the platform changes or drops, and on the variables that each key sets."""
    default_variables = spec.environment(Request(Intents())).variables
    for text in spec.environment(Request(job.backend, job.env)).notes:
        report.add("note", f"on {spec.name}, {text}")

    for key, value in job.backend.model_dump(exclude_unset=True).items():
        only_this_key = Intents().model_copy(update={key: value})
        variables = spec.environment(Request(only_this_key)).variables
        changed = [f"{name}={text}" for name, text in variables.items() if default_variables.get(name) != text]
        if changed:
            report.add("note", f"on {spec.name}, backend.{key} is translated to {', '.join(changed)}")


def _keys_that_need_special_kernels(job: Job) -> list[str]:
    """Return the job's keys that turn on 8-bit or 4-bit features, which not every platform supports."""
    keys = []
    if job.memory.frozen_dtype:
        keys.append("memory.frozen_dtype")
    if job.memory.text_encoder_4bit:
        keys.append("memory.text_encoder_4bit")
    if "8bit" in job.optimizer.name:
        keys.append("optimizer.name")
    return keys


def unsettled_errors(file: JobFile, findings: dict[str, Finding]) -> list[Finding]:
    """Return an error for each open entry of `[unsettled]`, the settings that `xb import` could not translate.

    `findings` has the importer's own finding by key, which is used if present. Otherwise the error is built from the
    reason that the job file gives.
    """
    errors = []
    for key in file.job.unsettled_keys:
        if key in findings:
            errors.append(findings[key])
        else:
            reason = str(file.job.unsettled[key])
            errors.append(Finding("error", reason, file.find_key_location(f"unsettled.{key}")))
    return errors
