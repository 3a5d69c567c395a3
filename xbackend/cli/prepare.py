"""`xb prepare`: tokenize or encode a job's data ahead of its run."""

from xbackend.cli.loading import JobSource
from xbackend.cli.options import Devices, Emulate, JobArgument, JobNumber, Overrides, Platform, ScriptArguments
from xbackend.launch.options import LaunchOptions
from xbackend.spec.registry import backend_spec


def prepare(
    job: JobArgument = None,
    arguments: ScriptArguments = None,
    number: JobNumber = None,
    platform: Platform = None,
    devices: Devices = None,
    overrides: Overrides = None,
    emulate: Emulate = False,
) -> None:
    """Tokenize the job's text, or encode its images, videos and captions, ahead of time."""
    from xbackend.launch import prepare as launch

    file = JobSource(job=job, arguments=arguments, number=number, overrides=overrides, devices=devices).load()
    options = LaunchOptions(platform=backend_spec(platform, emulate), emulate=emulate, devices=devices)
    for line in launch.prepare(file, options):
        print(line)
