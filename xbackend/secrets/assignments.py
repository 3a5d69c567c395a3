"""Masks secrets that a text assigns to a name, in shell, TOML, JSON or YAML syntax.

For example, `HF_TOKEN=abc` becomes `HF_TOKEN=***`, and `--password abc` becomes `--password ***`.
"""

import re

from xbackend.secrets.names import SWITCH_VALUES, has_secret_name
from xbackend.secrets.patterns import HIDDEN
from xbackend.secrets.values import is_long_key

#: A name, and what joins it to a value. The value begins where the match ends.
_ASSIGNMENT = re.compile(
    r"""
      # --flag VALUE, --flag=VALUE, or "--flag", VALUE in a list
      (?<![\w.-]) (?P<flag>--[\w.-]++) (?:=|[ \t]++(?!--)|["'],[ ]*)
      # NAME=VALUE, Java's -DNAME=VALUE, or JSON's "name": VALUE
    | (?<![\w.-]) (?:-D)? (?P<name>\w[\w.-]*+) (?:=|["']?[ \t]*+=[ \t]*+|["']:[ \t]*+)
      # YAML's name: VALUE, where the value is one word that ends its line
    | (?:^[ \t-]*+|["']) (?P<yaml_key>\w[\w-]*+) :[ \t]++ (?=\S++[ \t]*+(?:\#|$))
    """,
    re.VERBOSE | re.MULTILINE,
)
#: A value in triple, double or single quotes, which may be left open, or else a bare word.
_ANY_VALUE = re.compile(r"""\"\"\".*|'''.*|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|[^\s`]+""")
#: Matches a whole value, quoted or not, of 32 to 200 Base64 characters.
_LONG_WORD = re.compile(r"""["']?(?P<word>[\w+/=]{32,200}+)["']?(?![^\s`;,])""")
#: Messages use these in place of a real value, as in `--set env.HF_TOKEN=VALUE`.
_PLACEHOLDERS = ("VALUE", "value", HIDDEN)


def mask_assigned_secrets(text: str) -> str:
    """Return the text with `***` for each value that is assigned to a secret name, or that looks like a long key."""
    pieces = []
    copied_up_to = 0
    for assignment in _ASSIGNMENT.finditer(text):
        is_inside_masked_value = assignment.start() < copied_up_to
        if is_inside_masked_value:
            continue
        value = _match_secret_value(assignment)
        if value is None or _is_harmless(value[0]):
            continue

        pieces.append(text[copied_up_to : assignment.end()])
        pieces.append(HIDDEN)
        copied_up_to = value.end()

    pieces.append(text[copied_up_to:])
    return "".join(pieces)


def _match_secret_value(assignment: re.Match[str]) -> re.Match[str] | None:
    """Return a match for the value that follows the assignment if it is a secret, and otherwise None."""
    name = _normalize_name(assignment)
    if has_secret_name(name):
        return _ANY_VALUE.match(assignment.string, assignment.end())

    value = _LONG_WORD.match(assignment.string, assignment.end())
    if value is not None and is_long_key(name, value["word"]):
        return value
    return None


def _is_harmless(value: str) -> bool:
    """Return whether the value is a placeholder such as `VALUE`, or an on/off value such as `true`."""
    return value.startswith(_PLACEHOLDERS) or value.strip("\"',.").lower() in SWITCH_VALUES


def _normalize_name(assignment: re.Match[str]) -> str:
    """Return the assignment's name in the form that `has_secret_name` expects.

    Flags are judged more leniently than variables, and config keys are treated as flags: `data.text_key` becomes
    `--text_key`. A key of `[env]` is a variable: `env.HF_TOKEN` becomes `HF_TOKEN`.
    """
    if assignment["flag"]:
        return assignment["flag"]
    dotted_key = assignment["name"] or assignment["yaml_key"]
    table, _, name = dotted_key.rpartition(".")
    if table and table != "env":
        return f"--{name}"
    return name
