"""Running `xb verify` from a test."""

from pathlib import Path

from tests.harness import run_with_fault

#: One folder for each released trace format, with a job and the trace that was recorded from it.
FIXTURES = Path(__file__).parent / "fixtures"


def verify(xb, *options, platform="cpu", fault=None):
    """Run `xb verify` on job.toml. If `fault` is given, each worker calls it first, to inject a fault."""
    with run_with_fault(fault):
        return xb("verify", "job.toml", "--platform", platform, *options)
