"""Telling secrets by their names, to keep them out of scripts, job files and messages."""

import re

_WORDS = r"secret(?:[_-]\w+)?|passw(?:or)?d|credentials?"
_VARIABLE = rf"\w*(?:token|_key|apikey|_pwd|_pass|_pat|{_WORDS})(?:_id|_?\d+)?"
#: Fewer, since a model has tokens and keys of its own.
_FLAG = rf"--(?:[\w-]*[_.-])?(?:(?:hf|hub|auth|access|api|wandb|private)[_-]?(?:token|key)|{_WORDS})"
_LOGIN = re.compile(r"(?<=://)[^\s/@]{1,200}@")
_STATED = re.compile(rf"""(?<![\w.-])({_FLAG}[= ]+|{_VARIABLE}=)(?:"[^"]*"|'[^']*'|[^\s`]+)""", re.I)


def is_secret(name: str, value: str = "") -> bool:
    """Of a variable, or of a flag with its hyphens. An address with a login in it is one too."""
    return bool(re.fullmatch(f"{_FLAG}|{_VARIABLE}", name[:200], re.I) or _LOGIN.search(value))


def masked(text: str) -> str:
    return _LOGIN.sub("***@", _STATED.sub(r"\1***", text[:2000]))
