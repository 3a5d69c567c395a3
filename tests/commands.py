"""Loading a job as a command does."""

from xbackend.cli.loading import JobSource


def load_job(job, overrides, devices=None, output=None, arguments=None, number=None):
    """Return the job of a job file, or of another trainer's script or config."""
    source = JobSource(job=job, arguments=arguments, number=number, overrides=overrides, devices=devices, output=output)
    return source.load()
