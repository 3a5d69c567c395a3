"""Open another trainer's script or config as the JOB argument of an `xb` command, and apply the command's options.

`import_with_overrides` gives a `JobDraft` for each job in the file, and `job_file` validates a draft into the `JobFile`
that all commands take.

`overrides` are the texts of `--set KEY=VALUE`, and `options` are the job keys that options such as `--devices` set. An
override of `flags.NAME` replaces one of the script's flags instead of a job key.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from xbackend.dialects.batch import derive_batch, is_derived_batch_size
from xbackend.dialects.draft import JobDraft, derived_value, stated_value
from xbackend.dialects.importer import ImportResult, import_file
from xbackend.dialects.rendered import OWN_DIALECT
from xbackend.dialects.tables import drop_invalid_values, to_tables
from xbackend.dialects.values import ConfigValue
from xbackend.errors import InputError
from xbackend.job.file import JobFile, command_line_key_locations, validate_job
from xbackend.job.schema import ALTERNATIVES
from xbackend.secrets import is_secret

_FLAG_PREFIX = "flags."
#: The importer sets these keys to imitate a trainer, although it records them as derived or stated values.
_TRAINER_BEHAVIOR_KEYS = (
    "data.shuffle",
    "data.skip_frames",
    "schedule.decay_epochs",
    "train.master_weights",
    "optimizer.name",
)
#: These keys never count as implied, because removing a flag is a valid way to change a run's length or batch.
_LENGTH_AND_BATCH_KEYS = ("train.epochs", "train.micro_batch_size", "train.accumulation_steps")


def import_with_overrides(
    path: Path, arguments: Sequence[str], overrides: Sequence[str], devices: int | None = None
) -> ImportResult:
    """Import a file. The overrides of `flags.NAME` and `data.encoding` apply before a dialect reads it."""
    user_flags = {}
    for override in overrides:
        if override.startswith(_FLAG_PREFIX):
            name, _, value = override.removeprefix(_FLAG_PREFIX).partition("=")
            user_flags[name.strip()] = value

    user_keys = [_parse_override_key(override) for override in overrides]
    if devices:
        user_keys.append("cluster.devices_per_node")

    encoding = _parse_encoding_override(overrides)
    imported = import_file(path, arguments, user_flags=user_flags, user_keys=user_keys, encoding=encoding)
    for draft in imported.drafts:
        if draft.dialect != OWN_DIALECT:
            drop_invalid_values(draft)
    return imported


def _parse_override_key(override: str) -> str:
    return override.partition("=")[0].strip()


def _parse_encoding_override(overrides: Sequence[str]) -> str:
    """Return the user's `data.encoding`, validated in an empty job, since it is needed to read the real one."""
    encoding_overrides = [override for override in overrides if _parse_override_key(override) == "data.encoding"]
    return validate_job({}, encoding_overrides, {}, lambda key: "--set").data.encoding


def select_drafts(imported: ImportResult, number: int | None) -> list[JobDraft]:
    """Return the job that `--job NUMBER` picks, counted from 1, or without a number all jobs."""
    if number is None:
        return imported.drafts
    if number > len(imported.drafts):
        raise InputError(f"--job is {number}, but the file has {len(imported.drafts)} job(s).")
    return [imported.drafts[number - 1]]


def job_file(draft: JobDraft, overrides: Sequence[str], options: Mapping[str, ConfigValue]) -> JobFile:
    """Validate the draft as a job, with the user's overrides and options on top."""
    key_overrides = [override for override in overrides if not override.startswith(_FLAG_PREFIX)]
    key_locations = {key: entry.location for key, entry in draft.values.items() if entry.location}

    def locate(key: str) -> str:
        return str(key_locations.get(key, draft.location))

    tables = to_tables(draft, with_derived_batch=False)
    job = validate_job(tables, key_overrides, options, locate, root=draft.root)
    return JobFile(
        job,
        Path(draft.location.file).stem,
        draft.root,
        key_locations=key_locations | command_line_key_locations(key_overrides, options),
        importer_default_keys=find_implied_keys(draft, key_overrides, options),
    )


def find_implied_keys(draft: JobDraft, overrides: Sequence[str], options: Mapping[str, ConfigValue]) -> frozenset[str]:
    """Return the keys that the importer has added to imitate the trainer, and that the user has not chosen.

    An example is `data.subfolders = false` for diffusion-pipe. When a checkpoint of format 1 is resumed, it keeps its
    own values of these keys, because the importer that began the run may have set them differently.
    """
    if draft.dialect == OWN_DIALECT:
        return frozenset()

    importer_default_keys = {key for key, entry in draft.values.items() if entry.is_default}
    importer_default_keys.update(key for key in _TRAINER_BEHAVIOR_KEYS if key in draft.values)

    # Format 1 checkpoints may record "adamw" for a script that now imports as "adam". Other names are unaffected.
    if draft.get("optimizer.name") != "adam":
        importer_default_keys.discard("optimizer.name")
    importer_default_keys.difference_update(_LENGTH_AND_BATCH_KEYS, command_line_key_locations(overrides, options))
    return frozenset(importer_default_keys)


def copy_options_to_draft(draft: JobDraft, file: JobFile) -> None:
    """Copy what the user's options changed in `file` back into its draft, so that `xb import` prints it.

    This also removes secrets from `[env]`, drops the errors that the options have resolved, and derives the batch sizes
    again. In `file.key_locations`, a key that an option has set maps to None.
    """
    job = file.job
    tables = job.model_dump(exclude_none=True)
    changed_keys = [key for key, location in file.key_locations.items() if location is None]
    for key in changed_keys:
        _copy_option(draft, key, _get_dotted(tables, key))

    for name, text in job.env.items():
        if text and is_secret(name, text):
            draft.values.pop(f"env.{name}", None)
            draft.flag_outcomes[name] = "no effect: a job holds no secret: the workers get it from the shell"

    draft.unsettled = {key: error for key, error in draft.unsettled.items() if job.unsettled.get(key)}

    if changed_keys and job.cluster.devices_per_node:
        outdated_keys = [key for key in draft.values if is_derived_batch_size(draft, key)]
        for key in outdated_keys:
            del draft.values[key]
        draft.world_size = derived_value(job.cluster.devices_per_node * job.cluster.nodes, "nodes x devices")
        derive_batch(draft)


def _copy_option(draft: JobDraft, key: str, value: ConfigValue) -> None:
    """Set a key in place of its alternatives, as `train.steps` replaces `train.epochs`."""
    for alternatives in ALTERNATIVES:
        if key in alternatives:
            for alternative in alternatives:
                draft.values.pop(alternative, None)
    if value is not None and not key.startswith("unsettled."):
        draft.values[key] = stated_value(value, "an option")


def _get_dotted(tables: dict[str, ConfigValue], key: str) -> ConfigValue:
    """Return the value at a dotted key, or None."""
    value: ConfigValue = tables
    for name in key.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(name)
    return value
