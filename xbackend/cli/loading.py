"""Load the job that a command's JOB argument and options describe.

JOB is either a job file (TOML), or another trainer's script or config, which is imported. A script can have several
training commands. The importer returns a `JobDraft` for each, which has the job's keys and the warnings about them.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xbackend.cli.options import resolve_output
from xbackend.errors import InputError
from xbackend.job.file import JobFile, open_job
from xbackend.job.findings import Finding
from xbackend.launch.options import LaunchOptions
from xbackend.messages import note
from xbackend.spec.registry import PADDLE, backend_spec

if TYPE_CHECKING:
    from xbackend.dialects.draft import JobDraft

#: The `--set` assignment that `--platform paddle` implies.
PADDLE_ENGINE = "parallel.engine=mesh"


@dataclass(frozen=True)
class ImportedJobs:
    """The jobs of another trainer's file that a command works on, and what was found in the file as a whole."""

    drafts: list["JobDraft"]
    findings: list[Finding]


@dataclass(frozen=True, kw_only=True)
class JobSource:
    """The command-line values that determine the job. The importers are loaded only when they are needed."""

    #: The JOB argument. None selects ./xb.toml, or the demo if that file does not exist.
    job: str | None
    #: What follows `--`, which a script gets as its own arguments.
    arguments: list[str] | None
    #: `--job`: which of a script's jobs is meant, from 1.
    number: int | None
    #: Each `--set`, as KEY=VALUE.
    overrides: list[str] | None
    devices: int | None
    platform: str | None = None
    output: str | None = None

    @property
    def needs_import(self) -> bool:
        """Whether JOB is another trainer's script or config."""
        if self.job is None or not os.path.isfile(self.job):
            return False
        from xbackend.dialects.importer import is_other_trainers_file

        return is_other_trainers_file(Path(self.job))

    def make_launch_options(self, *, emulate: bool, rehearse: bool) -> LaunchOptions:
        """Return the launch options for `--platform`, `--devices` and `--output`. An unknown platform is an error."""
        return LaunchOptions(
            platform=backend_spec(self.platform, emulate),
            emulate=emulate,
            rehearse=rehearse,
            devices=self.devices,
            output=resolve_output(self.output),
        )

    def load(self) -> JobFile:
        """Return the job. For a script, print the import's warnings, and take its first job unless `--job` is given."""
        option_values = self._collect_option_values()
        if not self.needs_import:
            if self.arguments or (self.number or 1) > 1:
                raise InputError("a job file holds one job, and takes no arguments. Use --set KEY=VALUE.")
            return _with_inferred_task(open_job(self.job, self._collect_assignments(), option_values))

        imported = self.import_jobs()
        if len(imported.drafts) > 1:
            note(f"{self.job} has {len(imported.drafts)} jobs: taking the first. Choose another with --job N")
        draft = imported.drafts[0]
        for finding in (*imported.findings, *draft.findings):
            if finding.severity != "note":
                note(f"{finding.location}: {finding.message}")
        return self.load_draft(draft)

    def import_jobs(self) -> ImportedJobs:
        """Import JOB without running it, and return the job that `--job` selects, or else all of its jobs."""
        from xbackend.dialects import opening

        imported = opening.import_with_overrides(
            Path(str(self.job)), self.arguments or (), self._collect_assignments(), self.devices
        )
        return ImportedJobs(drafts=list(opening.select_drafts(imported, self.number)), findings=list(imported.findings))

    def load_draft(self, draft: "JobDraft") -> JobFile:
        """Return an imported job with the command's options applied, and with the task that its data implies."""
        return _with_inferred_task(self.apply_options(draft))

    def apply_options(self, draft: "JobDraft") -> JobFile:
        """Return an imported job with the command's options applied. Its data is not looked at."""
        from xbackend.dialects import opening

        return opening.job_file(draft, self._collect_assignments(), self._collect_option_values())

    def _collect_assignments(self) -> list[str]:
        """Return the `--set` assignments to apply. The user's come last, so that they override any implied one."""
        assignments = list(self.overrides or ())
        if self.platform == PADDLE:
            assignments.insert(0, PADDLE_ENGINE)
        return assignments

    def _collect_option_values(self) -> dict[str, object]:
        """Return the job's keys that `--devices` and `--output` set."""
        values: dict[str, object] = {}
        if self.devices is not None:
            values["cluster.devices_per_node"] = self.devices
        if self.output is not None:
            values["output.dir"] = resolve_output(self.output)
        return values


def _with_inferred_task(file: JobFile) -> JobFile:
    # `xb --help` and `xb import` have no use for the readers of data.
    from xbackend.data.task_choice import with_inferred_task

    return with_inferred_task(file)
