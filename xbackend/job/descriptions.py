"""What the documentation says of a job's tables and keys, as plain text."""

import re
from importlib import resources

#: Each has a section per table, headed `[name]`, with a row per key.
_PAGES = ("job-file.md", "backends.md")


def descriptions() -> dict[str, str]:
    """By a table's name, or a dotted key. Those of which the pages say nothing are left out."""
    found: dict[str, str] = {}
    for page in _PAGES:
        text = resources.files("xbackend.docs").joinpath(page).read_text(encoding="utf-8")
        for table, section in re.findall(r"^#+ `\[(\w+)\]`\n(.*?)(?=^#|\Z)", text, re.M | re.S):
            found[table] = _plain(re.split(r"^\|", section, maxsplit=1, flags=re.M)[0])
            for rows in re.findall(r"(?:^\|.*\n)+", section, re.M):
                (_, *headings), _, *body = (re.split(r"(?<!\\)\|", row)[1:-1] for row in rows.splitlines())
                for keys, *cells in body:
                    said = " ".join(_sentence(*pair) for pair in zip(headings, cells, strict=False) if pair[1].strip())
                    found |= {f"{table}.{key}": said for key in re.findall(r"`(\w+)`", keys)}
    return {key: text for key, text in found.items() if text}


def _sentence(heading: str, cell: str) -> str:
    label = "" if heading.strip() == "Meaning" else f"{heading.strip()}: "
    return f"{label}{_plain(cell).removesuffix('.')}."


def _plain(markdown: str) -> str:
    unlinked = re.sub(r"\[([^\[\]]*)\]\([^)]*\)", r"\1", markdown)
    return " ".join(unlinked.replace("`", "").replace("\\|", "|").split())
