"""Import the environment variables that a script exports to its trainer.

A platform's variable becomes a portable `[backend]` setting where one exists. For example, `HCCL_CONNECT_TIMEOUT=1200`
becomes `backend.connect_timeout_seconds = 1200`, which works on CUDA too. Other variables that the workers may read are
kept in the job's `[env]` table.
"""

import difflib
from collections import defaultdict
from collections.abc import Mapping

from xbackend.dialects.command_line import explain_unknown
from xbackend.dialects.draft import MAPPED, JobDraft, SourcedValue, stated_value
from xbackend.dialects.shell.values import SymbolicText
from xbackend.dialects.values import Setting
from xbackend.secrets import is_secret
from xbackend.spec.backend import Variable
from xbackend.spec.registry import backend_specs

#: These variables belong to libraries that xbackend's workers load too, so they are passed on.
_LIBRARY_PREFIXES = ("HF_", "TRANSFORMERS_", "TOKENIZERS_", "WANDB_", "TORCH_", "PYTORCH_", "GLOO_", "MKL_", "OMP_")
_ON_EVERY_PLATFORM = {"OMP_NUM_THREADS": Variable("threads", allowed=range(1, 4097))}
#: How similar a name must be to a platform's variable to count as a misspelling of it.
_MISSPELLING_SIMILARITY = 0.93


def read_environment(exported: Mapping[str, SymbolicText], draft: JobDraft) -> None:
    """Copy each exported variable into `draft`, or record why it is left out.

    A variable is left out if it is misspelt, is a secret, is not read by any worker, has an unknown value, or is one
    that xbackend sets itself.
    """
    known = dict(_ON_EVERY_PLATFORM)
    platform_prefixes: tuple[str, ...] = ()
    for spec in backend_specs():
        known.update(spec.variables)
        platform_prefixes += tuple(spec.variable_prefixes)

    left_out: dict[str, list[Setting]] = defaultdict(list)
    for name, text in exported.items():
        location = text.location if text.fragments else draft.location
        setting = Setting.from_words(name, [text], location)
        variable = known.get(name)

        intended_name = None
        if variable is None and name.startswith(platform_prefixes):
            intended_name = _correct_spelling(name, known)

        if intended_name:
            draft.warn(f"{name} is misspelt, so it has no effect", location, fix=f"write {intended_name}")
            draft.flag_outcomes[name] = "no effect: it is misspelt"
        elif is_secret(name, str(text)):
            left_out["a job holds no secret: the workers get it from the shell"].append(setting)
        elif variable is None and not name.startswith(platform_prefixes + _LIBRARY_PREFIXES):
            left_out["nothing in a worker of xbackend reads it"].append(setting)
        elif setting.unknown_part:
            left_out[explain_unknown(setting.unknown_part, draft)].append(setting)
        elif variable and variable.is_managed:
            left_out["xbackend sets it where a layout needs it"].append(setting)
        else:
            _put_variable(stated_value(str(text), name, location), variable or Variable(), draft)

    for reason, settings in left_out.items():
        draft.mark_no_effect(settings, reason)


def _correct_spelling(name: str, known: Mapping[str, Variable]) -> str | None:
    """Return the known variable that `name` is an anagram or a near match of, or None if there is none."""
    for candidate in known:
        if sorted(candidate) == sorted(name):
            return candidate
    similar = difflib.get_close_matches(name, known, n=1, cutoff=_MISSPELLING_SIMILARITY)
    return similar[0] if similar else None


def _put_variable(exported: SourcedValue, variable: Variable, draft: JobDraft) -> None:
    """Translate a variable into `[backend]` settings that suit any platform, or keep it in `[env]` if it has none."""
    name = exported.origin.cause
    try:
        intents = variable.intents(exported.value)
    except ValueError as error:
        draft.warn(
            f"{name}={exported.value} is out of range, and is left out", exported.location, fix=f"give it {error}"
        )
        draft.flag_outcomes[name] = "no effect: it is out of range"
        return

    draft.flag_outcomes[name] = MAPPED
    if intents is None:
        draft.put(f"env.{name}", exported)
        return
    for key, value in intents.items():
        if f"backend.{key}" not in draft.values:
            draft.put(f"backend.{key}", exported.with_value(value))
