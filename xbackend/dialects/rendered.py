"""Recover the job from a launch script that `xb render` wrote.

Such a script embeds its job as TOML in the variable `XB_JOB`, so there are no flags to translate.
"""

import os
import re
import tomllib
from pathlib import Path

from xbackend.dialects.command_line import require_decoded
from xbackend.dialects.draft import JobDraft, stated_value
from xbackend.dialects.shell.script import Script
from xbackend.dialects.shell.values import SymbolicText
from xbackend.errors import InputError
from xbackend.files.documents import parse_toml
from xbackend.job.findings import SourceLocation
from xbackend.secrets import mask_secrets

#: The dialect of a draft that holds a job of xbackend's own.
OWN_DIALECT = "xbackend"
#: The variable in which a rendered script has its job file.
JOB_VARIABLE = "XB_JOB"


def is_rendered(script_text: str) -> bool:
    """Return whether `xb render` wrote this script, judging by its line `export XB_JOB`."""
    return bool(re.search(f"^export {JOB_VARIABLE}$", script_text, re.MULTILINE))


def read_rendered_job(script: Script, path: Path) -> JobDraft:
    """Return the job in a rendered script, with the working folder and the output folder that the script sets."""
    job_text = script.variables[JOB_VARIABLE]
    root = script.variables.get("XB_ROOT", SymbolicText())
    output = script.variables.get("XB_OUTPUT", SymbolicText())
    for text in (job_text, root, output):
        require_decoded(text.unknown_part, "utf-8")

    try:
        tables = parse_toml(str(job_text), path)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: its job is not valid TOML: {mask_secrets(str(error))}.") from None

    draft = JobDraft(SourceLocation(str(path), 1), Path.cwd(), OWN_DIALECT)
    if root.known_value_with_tilde and os.path.isdir(root.known_value_with_tilde):
        draft.root = Path(root.known_value_with_tilde)

    location = SourceLocation(str(path))
    for name, table in tables.items():
        if isinstance(table, dict) and table:
            for key, value in table.items():
                draft.values[f"{name}.{key}"] = stated_value(value, key, location)
        else:
            draft.values[name] = stated_value(table, name, location)

    if output.known_value_with_tilde:
        draft.put("output.dir", stated_value(output.known_value_with_tilde, "XB_OUTPUT", location))
    return draft
