"""Load the job that a command's JOB argument and options describe.

JOB is either a job file (TOML), or a "foreign" file: another trainer's script or config, which is imported. A script
can have several training commands. The importer returns a `Draft` for each, which has the job's keys and the findings
(errors, warnings and notes) about them.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xbackend.cli.options import absolute_output
from xbackend.errors import InputError
from xbackend.job.file import JobFile, open_job
from xbackend.job.findings import Finding
from xbackend.messages import note
from xbackend.spec.registry import PADDLE

if TYPE_CHECKING:
    from xbackend.dialects.draft import Draft

#: The `--set` assignment that `--platform paddle` implies.
PADDLE_ENGINE = "parallel.engine=mesh"


@dataclass(frozen=True)
class ImportedJobs:
    """The jobs of another trainer's file that a command works on, and what was found in the file as a whole."""

    drafts: list["Draft"]
    findings: list[Finding]


@dataclass(frozen=True, kw_only=True)
class JobSource:
    """The command-line values that determine the job. The importers are loaded only when they are needed."""

    #: The JOB argument. None is ./xb.toml, or else the demo.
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
    def is_foreign(self) -> bool:
        """Whether JOB is another trainer's script or config."""
        if self.job is None or not os.path.isfile(self.job):
            return False
        from xbackend.dialects.importer import is_other_trainers_file

        return is_other_trainers_file(Path(self.job))

    def load(self) -> JobFile:
        """Return the job. For a script, print the import's warnings, and take its first job unless `--job` is given."""
        key_values = self._key_values()
        if not self.is_foreign:
            if self.arguments or (self.number or 1) > 1:
                raise InputError("a job file holds one job, and takes no arguments. Use --set KEY=VALUE.")
            return open_job(self.job, self._assignments(), key_values)

        imported = self.import_jobs()
        if len(imported.drafts) > 1:
            note(f"{self.job} has {len(imported.drafts)} jobs: taking the first. Choose another with --job N")
        draft = imported.drafts[0]
        for finding in (*imported.findings, *draft.findings):
            if finding.severity != "note":
                note(f"{finding.place}: {finding.message}")
        return self.job_of(draft)

    def import_jobs(self) -> ImportedJobs:
        """Read a foreign JOB, and return the job that `--job` names, or else all of them. Nothing in it is run."""
        from xbackend.dialects import opening

        imported = opening.import_with_overrides(
            Path(str(self.job)), self.arguments or (), self._assignments(), self.devices
        )
        return ImportedJobs(drafts=list(opening.select_drafts(imported, self.number)), findings=list(imported.findings))

    def job_of(self, draft: "Draft") -> JobFile:
        """Return an imported job with the command's options applied."""
        from xbackend.dialects import opening

        return opening.job_file(draft, self._assignments(), self._key_values())

    def _assignments(self) -> list[str]:
        """Return the `--set` assignments to apply. The user's come last, so that they override any implied one."""
        assignments = list(self.overrides or ())
        if self.platform == PADDLE:
            assignments.insert(0, PADDLE_ENGINE)
        return assignments

    def _key_values(self) -> dict[str, object]:
        """Return the job's keys that `--devices` and `--output` set."""
        values: dict[str, object] = {}
        if self.devices is not None:
            values["cluster.devices_per_node"] = self.devices
        if self.output is not None:
            values["output.dir"] = absolute_output(self.output)
        return values
