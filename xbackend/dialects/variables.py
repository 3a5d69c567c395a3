"""A launch's exported variables, as intents and as the job's `[env]`."""

import difflib
from collections.abc import Mapping

from xbackend.dialects.draft import Draft, Known, Origin
from xbackend.dialects.settings import why_unknown
from xbackend.dialects.shell.values import Text
from xbackend.dialects.values import Value
from xbackend.secrets import is_secret
from xbackend.spec.backend import Variable
from xbackend.spec.registry import backend_specs

#: Those of libraries that the workers load too.
_PASSED_ON = ("HF_", "TRANSFORMERS_", "TOKENIZERS_", "WANDB_", "TORCH_", "PYTORCH_", "GLOO_", "MKL_", "OMP_")
_SHARED = {"OMP_NUM_THREADS": Variable("threads", allowed=range(1, 4097))}


def read_variables(exported: Mapping[str, Text], draft: Draft) -> None:
    known = _SHARED | {name: variable for spec in backend_specs() for name, variable in spec.variables.items()}
    prefixes = tuple(prefix for spec in backend_specs() for prefix in spec.variable_prefixes)
    left_out: dict[str, list[Value]] = {}
    for name, text in exported.items():
        place = text.pieces[0].place if text.pieces else draft.place
        value, variable = Value.of_words(name, [text], place), known.get(name)
        stated = Known(str(text), Origin("stated", name, place))
        if variable is None and name.startswith(prefixes) and (near := _meant(name, known)):
            draft.say("warning", f"{name} is misspelt, so it has no effect", place, f"write {near}")
            draft.fates[name] = "no effect: it is misspelt"
        elif is_secret(name, str(text)):
            left_out.setdefault("a job holds no secret: the workers get it from the shell", []).append(value)
        elif variable is None and not name.startswith(prefixes + _PASSED_ON):
            left_out.setdefault("nothing in a worker of xbackend reads it", []).append(value)
        elif value.gap or (variable and variable.is_managed):
            reason = why_unknown(value, draft) if value.gap else "xbackend sets it where a layout needs it"
            left_out.setdefault(reason, []).append(value)
        else:
            _put(name, stated, variable or Variable(), draft)
    for reason, dropped in left_out.items():
        draft.without_effect(dropped, reason)


def _meant(name: str, known: Mapping[str, Variable]) -> str | None:
    shuffled = [other for other in known if sorted(other) == sorted(name)]
    return next(iter(shuffled or difflib.get_close_matches(name, known, 1, 0.93)), None)


def _put(name: str, stated: Known, variable: Variable, draft: Draft) -> None:
    draft.fates[name] = "mapped"
    try:
        intents = variable.intents(stated.value)
    except ValueError as error:
        draft.say("warning", f"{name}={stated.value} is out of range, and is left out", stated, f"give it {error}")
        draft.fates[name] = "no effect: it is out of range"
        return
    if intents is None:
        draft.put(f"env.{name}", stated)
    for key, value in (intents or {}).items():
        if f"backend.{key}" not in draft.values:
            draft.put(f"backend.{key}", Known(value, stated.origin))
