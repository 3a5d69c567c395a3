"""Reads the split, the time span and the crop from per-file JSON, such as `cat.json` for `cat.mp4`.

Together, these JSON files are treated as the records of one manifest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from xbackend.data.media.caption_files import CaptionFiles, JsonSidecar
from xbackend.data.media.caption_json import TEXT_KEYS, find_caption_key
from xbackend.data.media.columns import ColumnReader
from xbackend.data.media.rows import WHOLE_VIDEO, FileMessages, InvalidRowError, MediaRow
from xbackend.data.media.selection_columns import add_selection, find_selection_keys, lift_nested_selection
from xbackend.data.media.tables import flatten
from xbackend.job.schema import Data

#: How messages refer to all the JSON files together.
_TABLE_NAME = "the per-file JSON"


class _ParsedSidecar(NamedTuple):
    row: MediaRow
    #: The JSON file's fields, with nested ones under names such as `meta.split`.
    values: Mapping[str, object]
    #: The keys that are accounted for, and so are not reported as unread.
    read_keys: set[str]


def apply_json_sidecars(
    rows: Sequence[MediaRow], caption_files: CaptionFiles, data: Data, warnings: FileMessages
) -> list[MediaRow]:
    """Return `rows` with the split, the time span and the crop that their JSON files specify.

    A row uses the JSON file that supplied its caption. Failing that, a row that is not from a manifest or a list uses
    the JSON file beside it, but only for its split. Warnings about fields that are not read are added to `warnings`.
    """
    columns = ColumnReader(_TABLE_NAME, data, warnings)
    has_captions_in_json = False

    for row in rows:
        sidecar = caption_files.read_caption_source_json(row.file)
        if sidecar is not None:
            has_captions_in_json = True
            parsed = _read_caption_source(row, sidecar)
            columns.add(parsed.row, parsed.values, parsed.read_keys)
            continue

        # The times in other JSON files are ignored: they often say where the file was cut from a longer one.
        if row.location is None:
            sidecar = caption_files.read_json_beside(row.file)
        values = flatten(sidecar.values) if sidecar else {}
        columns.add(row, values, _find_blank_caption_keys(values))

    marked_rows = columns.finish()
    if has_captions_in_json:
        columns.note_unread_columns()
    return marked_rows


def _read_caption_source(row: MediaRow, sidecar: JsonSidecar) -> _ParsedSidecar:
    """Apply the span and the crop in the JSON file that supplied the row's caption, unless the row has a span."""
    values = flatten(sidecar.values)
    read_keys = _find_blank_caption_keys(values)
    caption_key = find_caption_key(sidecar.values)
    if caption_key is not None:
        read_keys.add(caption_key)

    if row.frame_span != WHOLE_VIDEO or row.time_span is not None:
        return _ParsedSidecar(row, values, read_keys)

    values = lift_nested_selection(values)
    read_keys |= find_selection_keys(values)
    try:
        # An error should cite the JSON file, so that is the row's location while the values are parsed.
        selected = add_selection(replace(row, location=str(sidecar.path)), values)
        row = replace(selected, location=row.location)
    except InvalidRowError as error:
        row = replace(row, skip_reason=row.skip_reason or str(error))
    return _ParsedSidecar(row, values, read_keys)


def _find_blank_caption_keys(values: Mapping[str, object]) -> set[str]:
    """Return the caption keys that are empty or absent in `values`. These need not be reported as unread."""
    return {key for key in TEXT_KEYS if not values.get(key)}
