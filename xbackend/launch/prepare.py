"""`xb prepare`: tokenize or encode a job's data into the cache, which `xb train` would otherwise do at its start.

The task's `DataReader` does the work. Text is tokenized in this process. A reader with an `encoding_worker`, as for
images and videos, needs devices to run the VAE and the text encoders.
"""

import os
from dataclasses import replace

from xbackend.data.reader import DataReader, load_reader
from xbackend.errors import InputError
from xbackend.job.checks import require_no_unsettled_keys
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel, resolve_model
from xbackend.job.variables import platform_variables
from xbackend.launch.environment import apply_job_variables
from xbackend.launch.machine import open_machine
from xbackend.launch.options import LaunchOptions
from xbackend.launch.resolve import adapt_job_to_machine
from xbackend.ranks import launcher_rank_info
from xbackend.rundir.inherited import with_inherited_settings


def prepare(file: JobFile, options: LaunchOptions) -> list[str]:
    """Fill the job's cache, and return the lines to print. The job's layout does not matter, and is not checked."""
    apply_job_variables(file)
    file, _ = with_inherited_settings(file)
    model = resolve_model(file)
    reader = load_reader(model)

    if reader.encoding_worker:
        return _prepare_on_devices(file, model, reader, options)
    # No device is used, but a variable such as OMP_NUM_THREADS still limits the work on the host.
    os.environ.update(platform_variables(file.job.env))
    data = reader.prepare(file, model)
    return reader.describe(file.job, model, data, newly_encoded=0)


def _prepare_on_devices(file: JobFile, model: ResolvedModel, reader: DataReader, options: LaunchOptions) -> list[str]:
    """Encode the data in parallel on this machine's devices. Under a launcher, only rank 0 returns any lines."""
    problems = list(model.task.problems(file.job, model.sizes))
    if problems:
        raise InputError("\n".join(problems))
    require_no_unsettled_keys(file.job)

    job = adapt_job_to_machine(file.job, options, launcher_rank_info())
    file = replace(file, job=job)
    machine = open_machine(file, model, options, worker=str(reader.encoding_worker))
    data = reader.prepare(file, model)

    # On a CPU, one rank uses every core.
    visible = machine.visible_device_count
    ranks = options.devices or visible or 1
    if visible and ranks > visible:
        raise InputError(f"--devices is {ranks}, but this machine has {visible} visible. Use that or less.")

    # Under a launcher, run even with nothing to encode: other ranks may have work, and wait for this one to join.
    unencoded = reader.count_unencoded(job, data)
    if unencoded or machine.rank_info:
        machine.run(ranks, job, model, data, options.platform.name, options.emulate)

    if not machine.is_first_rank:
        return []
    return reader.describe(job, model, data, newly_encoded=unencoded)
