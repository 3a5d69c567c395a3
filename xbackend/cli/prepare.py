"""`xb prepare`"""

from xbackend.cli.options import Arguments, Devices, Emulate, JobArgument, Number, Overrides, Platform, load_job
from xbackend.launch.options import LaunchOptions
from xbackend.spec.registry import backend_spec


def prepare(
    job: JobArgument = None,
    arguments: Arguments = None,
    number: Number = None,
    platform: Platform = None,
    devices: Devices = None,
    overrides: Overrides = None,
    emulate: Emulate = False,
) -> None:
    """Tokenize the job's text, or encode its images, videos and captions, ahead of time."""
    from xbackend.launch import prepare as launch

    file = load_job(job, overrides, devices, None, arguments, number)
    options = LaunchOptions(platform=backend_spec(platform, emulate), emulate=emulate, devices=devices)
    for line in launch.prepare(file, options):
        print(line)
