"""`xb prepare`: do the work on the data that `xb train` would begin with."""

import os
from dataclasses import replace

from xbackend.data.media.plan import prepare_media
from xbackend.data.tokens import prepare_tokens
from xbackend.errors import InputError
from xbackend.job.diffusion_shapes import media_problems
from xbackend.job.file import JobFile
from xbackend.job.model import resolve_model
from xbackend.launch.machine import prepare_machine
from xbackend.rundir.carried import with_carried_settings
from xbackend.spec.backend import BackendSpec


def prepare(file: JobFile, spec: BackendSpec, emulate: bool, devices: int | None) -> list[str]:
    """Returns the lines to print. Under a launcher, only the first rank has any."""
    os.environ.update(file.job.env)  # It may say where the caches are.
    file, _ = with_carried_settings(file)
    model = resolve_model(file)
    if (rules := model.sizes.diffusion) is None:
        return prepare_tokens(file, model).describe(file.job)
    if problems := list(media_problems(file.job, model.sizes)):
        raise InputError("\n".join(problems))
    file, machine = prepare_machine(file, spec, "xbackend.diffusion.encode:prepare_worker", emulate, False, devices)
    data = prepare_media(file, replace(model, lora=None), rules)
    # Any number of ranks can share the work, so the job's layout does not matter. On a CPU, one rank uses every core.
    ranks = devices or machine.available or 1
    if machine.available and ranks > machine.available:
        raise InputError(f"--devices is {ranks}, but this machine has {machine.available} visible. Use that or less.")
    entries = data.entries(file.job)
    missing = sum(not path.exists() for path in entries)
    if missing or machine.rank_info:  # A launcher's other ranks may lack what this one has, and wait for it to join.
        machine.run(ranks, file.job, model, data, spec.name, emulate)
    if machine.rank_info and machine.rank_info.rank:
        return []
    size = sum(path.stat().st_size for path in entries)
    return [
        *data.survey.table(rules, None, data.caption_tokens, file.job.data.last_batch),
        f"Encoded {missing:,} entries and found {len(entries) - missing:,} cached: {size / 1e6:,.1f} MB in "
        f"{data.cache.folder}",
    ]
