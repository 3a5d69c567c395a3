"""Any command's JOB argument, which may be another trainer's script or config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xbackend.dialects.batch import derive_batch
from xbackend.dialects.draft import Draft, Known, Origin, derived
from xbackend.dialects.importer import Imported, import_file
from xbackend.dialects.result import drop_invalid, follows, tables_of
from xbackend.errors import InputError
from xbackend.job.file import JobFile, not_in_file, validate_job
from xbackend.job.schema import ALTERNATIVES
from xbackend.secrets import is_secret

_FLAGS = "flags."
#: Keys that follow from a trainer's rules rather than from its defaults.
_RULES = ("data.shuffle", "data.skip_frames", "schedule.decay_epochs", "train.master_weights", "optimizer.name")
#: A run's length and batch are the file's to change between runs, even by leaving a flag out.
_LENGTH_AND_BATCH = ("train.epochs", "train.micro_batch_size", "train.accumulation_steps")


def import_with(path: Path, arguments: Sequence[str], overrides: Sequence[str], devices: int | None = None) -> Imported:
    """`--set flags.NAME=VALUE` is applied before the dialect reads the flags."""
    pairs = (text.removeprefix(_FLAGS).partition("=") for text in overrides if text.startswith(_FLAGS))
    keys = [text.partition("=")[0].strip() for text in overrides] + ["cluster.devices_per_node"] * bool(devices)
    encoding = _encoding_in(overrides)
    imported = import_file(path, arguments, {name.strip(): value for name, _, value in pairs}, keys, encoding)
    for draft in imported.drafts:
        if draft.dialect != "xbackend":
            drop_invalid(draft)
    return imported


def _encoding_in(overrides: Sequence[str]) -> str:
    """The user's `data.encoding`, which is needed before there is a job to set it in."""
    own = [text for text in overrides if text.partition("=")[0].strip() == "data.encoding"]
    return validate_job({}, own, {}, lambda key: "--set").data.encoding


def chosen(imported: Imported, number: int | None) -> list[Draft]:
    if number is not None and number > len(imported.drafts):
        raise InputError(f"--job is {number}, but the file has {len(imported.drafts)} job(s).")
    return imported.drafts if number is None else [imported.drafts[number - 1]]


def job_file(draft: Draft, overrides: Sequence[str], options: Mapping[str, Any]) -> JobFile:
    places = {key: known.origin.place for key, known in draft.values.items() if known.origin.place}
    overrides = [text for text in overrides if not text.startswith(_FLAGS)]
    tables = tables_of(draft, to_run=True)
    job = validate_job(tables, overrides, options, lambda key: str(places.get(key, draft.place)), root=draft.root)
    return JobFile(
        job,
        Path(draft.place.file).stem,
        draft.root,
        places=places | not_in_file(overrides, options),
        implied=implied_keys(draft, overrides, options),
    )


def implied_keys(draft: Draft, overrides: Sequence[str], options: Mapping[str, Any]) -> frozenset[str]:
    """The keys that the importer states for the trainer. A run that an older importer began keeps its own values."""
    if draft.dialect == "xbackend":
        return frozenset()
    implied = {key for key, known in draft.values.items() if known.origin.kind == "default" or key in _RULES}
    if draft.get("optimizer.name") != "adam":
        implied.discard("optimizer.name")  # Plain Adam alone has been imported as another optimizer.
    return frozenset(implied - {*_LENGTH_AND_BATCH, *not_in_file(overrides, options)})


def adopt(draft: Draft, file: JobFile) -> None:
    """Bring the draft up to what options have made of its job."""
    tables, changed = file.job.model_dump(exclude_none=True), [key for key, place in file.places.items() if not place]
    for key in changed:
        value: Any = tables
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        for other in (other for pair in ALTERNATIVES if key in pair for other in pair):
            draft.values.pop(other, None)
        if value is not None and not key.startswith("unsettled."):
            draft.values[key] = Known(value, Origin("stated", "an option"))
    for name, text in file.job.env.items():
        if text and is_secret(name, text):
            draft.values.pop(f"env.{name}", None)
            draft.fates[name] = "no effect: a job holds no secret: the workers get it from the shell"
    draft.unsettled = {key: found for key, found in draft.unsettled.items() if file.job.unsettled.get(key)}
    if changed and (per_node := file.job.cluster.devices_per_node):
        draft.values = {key: known for key, known in draft.values.items() if not follows(draft, key)}
        draft.world = derived(per_node * file.job.cluster.nodes, "nodes x devices")
        derive_batch(draft)
