"""What a variable holds after a condition that only running the script would decide."""

import itertools
import operator
import re
from dataclasses import replace

from xbackend.dialects.shell.values import Piece, Text, Variable


def agreed(ours: Variable, theirs: Variable, unknown: Piece) -> Variable:
    """What two branches have in common, such as the flags that both begin with, and an unknown for the rest."""

    def disputed(*texts: str) -> Text:
        found = re.findall(r"(?<!\S)--[a-zA-Z][\w-]*", " ".join(texts))
        nested = (flag for text in (*ours.values(), *theirs.values()) for piece in text.pieces for flag in piece.flags)
        return Text((replace(unknown, flags=tuple(dict.fromkeys((*found, *nested)))),))

    first, second = ([str(text) for text in variable.values()] for variable in (ours, theirs))
    if first == second:
        return ours
    if len(first) > 1 or len(second) > 1:
        kept = len(list(itertools.takewhile(bool, map(operator.eq, first, second))))
        return dict(list(ours.items())[:kept]) | {str(kept): disputed(*first[kept:], *second[kept:])}
    shorter, longer = sorted((ours.get("0", Text()), theirs.get("0", Text())), key=lambda text: len(str(text)))
    common, space = str(shorter).strip(), Text.of(" ", unknown.place)
    before, found, after = f" {longer} ".partition(f" {common} ")
    if not (common.startswith("--") and found) or before.strip()[:1] not in "-" or after.strip()[:1] not in "-$":
        return {"0": disputed(*first, *second)}
    parts = [disputed(before)] * bool(before.strip()) + [shorter] + [disputed(after)] * bool(after.strip())
    return {"0": Text(tuple(piece for part in parts for piece in (part + space).pieces))}
