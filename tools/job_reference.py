"""Write the tables of docs/job-file.md from the descriptions in the job's schema. `make docs` runs this."""

from collections.abc import Mapping
from pathlib import Path

from pydantic.fields import FieldInfo

from xbackend.job.diffusion_tables import DiffusionData
from xbackend.job.problems import table_class
from xbackend.job.schema import Job
from xbackend.spec.table import describe_default

PAGE = Path(__file__).parents[1] / "docs" / "job-file.md"
#: Only the part of the page between these two lines is generated.
BEGIN = "<!-- `make docs` writes what follows from the schema. Edit the descriptions there. -->"
END = "<!-- The generated part ends here. -->"

_TEXT_KEYS = (
    "seq_len",
    "tokenizer",
    "text_part_characters",
    "reset_attention_mask",
    "reset_position_ids",
    "eod_mask_loss",
    "eod_token",
)


def updated_page(page: str) -> str:
    """Return the page with a new generated part."""
    introduction, rest = page.split(BEGIN)
    _, conclusion = rest.split(END)

    paragraphs = [BEGIN]
    for name, field in Job.model_fields.items():
        paragraphs += _section(name, field)
    paragraphs.append(END)
    return introduction + "\n\n".join(paragraphs) + conclusion


def _section(name: str, field: FieldInfo) -> list[str]:
    """Return the paragraphs on one of the job's tables: a heading, its description and its keys."""
    paragraphs = [f"## `[{name}]`", _description(name, field)]
    table = table_class(field)
    if table is None:
        return paragraphs
    if name == "data":
        return paragraphs + _data_keys(table.model_fields)
    return [*paragraphs, _markdown_table(table.model_fields)]


def _data_keys(fields: Mapping[str, FieldInfo]) -> list[str]:
    """Return the keys of `[data]` in three tables, since most of them apply to only one kind of data."""
    for_text = {key: fields[key] for key in _TEXT_KEYS}
    for_media = DiffusionData.model_fields
    for_both = {key: field for key, field in fields.items() if key not in for_text and key not in for_media}
    return [
        _markdown_table(for_both),
        "These keys are for text:",
        _markdown_table(for_text),
        "These keys are for [images and videos](media-data.md):",
        _markdown_table(for_media),
    ]


def _markdown_table(fields: Mapping[str, FieldInfo]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in fields.items():
        row = f"| `{key}` | {describe_default(field)} | {_description(key, field)} |"
        rows.append(row.replace("|  |", "| |"))
    return "\n".join(rows)


def _description(key: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"the key {key} has no description. Declare it with `setting`.")
    return field.description


if __name__ == "__main__":
    PAGE.write_text(updated_page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
