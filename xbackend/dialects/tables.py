"""Convert an imported job into the nested tables of a job file, and remove the values that the schema rejects.

A draft stores its values by dotted key, so `optimizer.lr` becomes `tables["optimizer"]["lr"]`.
"""

from pydantic import ValidationError

from xbackend.dialects.batch import is_derived_batch_size
from xbackend.dialects.draft import JobDraft
from xbackend.dialects.values import ConfigValue
from xbackend.job.credentials import CREDENTIAL_ERROR, find_keys_with_credentials
from xbackend.job.schema import Job

#: In these tables a key is a name from the script, which may itself hold dots.
FREE_FORM_TABLES = ("env", "unsettled")
#: Leaving out one of these keys does not change the training.
_OPTIONAL_KEY_PREFIXES = ("backend.", "env.", "output.")
#: Dropping a value can make another invalid, so the job is validated again, up to this many times.
_MAX_VALIDATIONS = 10


def to_tables(draft: JobDraft, *, with_derived_batch: bool = True) -> dict[str, ConfigValue]:
    """Return the draft's values as nested dicts, in the schema's order, with its errors under "unsettled".

    With `with_derived_batch=False`, a batch size that was derived from the script's device count is left out. That
    suits a job that is about to run, possibly on another number of devices.
    """
    tables: dict[str, ConfigValue] = {}
    for key, entry in draft.values.items():
        if with_derived_batch or not is_derived_batch_size(draft, key):
            _set_dotted(tables, key, entry.value)

    if draft.unsettled:
        tables["unsettled"] = {key: f"{error.message}. Fix: {error.fix}" for key, error in draft.unsettled.items()}

    in_schema_order = {name: tables[name] for name in Job.model_fields if name in tables}
    return in_schema_order | tables


def _set_dotted(tables: dict[str, ConfigValue], key: str, value: ConfigValue) -> None:
    """Store `value` in the nested `tables` under a dotted key, and create the tables on the way."""
    names = key.split(".")
    if names[0] in FREE_FORM_TABLES:
        names = key.split(".", maxsplit=1)

    table = tables
    for name in names[:-1]:
        table = table.setdefault(name, {})
    table[names[-1]] = value


def drop_invalid_values(draft: JobDraft) -> None:
    """Remove from `draft`, and report, each value that contains a credential or that the job's schema rejects."""
    for refused in find_keys_with_credentials(to_tables(draft), draft.root):
        keys = [key for key in draft.values if _is_within(key, refused)]
        for key in keys:
            _drop(draft, key, f"{draft.values[key].origin.cause} gives a {key} that {CREDENTIAL_ERROR}")

    for _ in range(_MAX_VALIDATIONS):
        try:
            Job.model_validate(to_tables(draft))
            return
        except ValidationError as error:
            for problem in error.errors():
                location = ".".join(str(part) for part in problem["loc"])
                _drop_refused(draft, location, problem["msg"])


def _drop_refused(draft: JobDraft, location: str, pydantic_message: str) -> None:
    """Remove the value at or above the dotted `location` of a validation error. For a table, remove its last value."""
    keys = [key for key in draft.values if _is_within(location, key)]
    if not keys:
        keys_in_table = [key for key in draft.values if _is_within(key, location)]
        keys = keys_in_table[-1:]

    rule = pydantic_message.removeprefix("Value error, ").replace("Input should be", "it must be")
    for key in keys:
        refused = draft.values[key]
        _drop(draft, key, f"{refused.origin.cause} gives {key} = {refused.value!r}, but {rule}")


def _is_within(inner: str, outer: str) -> bool:
    """Whether the dotted key `inner` is `outer`, or lies in it."""
    return inner == outer or inner.startswith(f"{outer}.")


def _drop(draft: JobDraft, key: str, message: str) -> None:
    """Remove a key from `draft`. That is a warning if the key does not affect training, and an error otherwise."""
    dropped = draft.values.pop(key)
    if key.startswith(_OPTIONAL_KEY_PREFIXES):
        draft.warn(f"{message}, so it is left out", dropped.location)
    else:
        draft.add_error(key, message, dropped.location)
