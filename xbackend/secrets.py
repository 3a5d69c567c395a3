"""Telling secrets by their names, to keep them out of scripts, job files and messages."""

import re

_NAME = (
    r"(?:[\w-]*[_-])?(?:(?:hf|hub|auth|access|api|wandb|private)[_-]?(?:token|key)|secret(?:[_-]\w+)?|passw(?:or)?d"
    r"|credentials?|(?-i:TOKEN|(?<=_)(?:KEY|PASS|PAT)))(?:[_-]id)?"
)
_LOGIN = re.compile(r"(?<=://)[^\s/@]{1,200}@")
_STATED = re.compile(rf"""(?<![\w-])(--{_NAME}[= ]+|{_NAME}["']? ?[=:] ?)(?:"[^"]*"|'[^']*'|[^\s`]+)""", re.I)


def is_secret(name: str, value: str = "") -> bool:
    """Of a variable or a flag. An address with a login in it is one too."""
    return bool(re.fullmatch(_NAME, name[-100:], re.I) or _LOGIN.search(value))


def masked(text: str) -> str:
    return _LOGIN.sub("***@", _STATED.sub(r"\1***", text[:2000]))
