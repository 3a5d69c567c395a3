"""How messages become the findings of `xb check`."""

import json
from pathlib import Path

from xbackend.job.findings import Finding, SourceLocation
from xbackend.job.review import CheckReport


def test_blank_lines_are_not_findings():
    report = CheckReport()
    report.add("error", "first\n\n  \nsecond\n")
    assert report.findings == [Finding("error", "first"), Finding("error", "second")]


def test_a_path_with_a_space_keeps_its_location(xb):
    Path("my job.toml").write_text('[model]\nsource = "base"\n[train]\nsteps = -1\n')
    (finding,) = json.loads(xb("check", "my job.toml", "--json").out)["findings"]
    assert (finding["file"], finding["line"]) == ("my job.toml", 4)


def test_words_before_a_location_are_not_taken_for_its_path():
    report = CheckReport()
    report.add("error", "job.toml:3: bad\nit is set in job.toml:3: bad")
    assert [finding.location for finding in report.findings] == [SourceLocation("job.toml", 3), None]
