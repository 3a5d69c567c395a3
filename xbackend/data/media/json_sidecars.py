"""Applies the settings in a per-file JSON "sidecar", such as `cat.json` for `cat.mp4`, to the file's row.

`listing` calls this after the captions are read. The sidecars are treated as the records of one manifest: a
`ColumnReader` finds the split in fields such as `"split": "val"`, and `add_selection` finds a time span or a crop.
"""

from collections.abc import Sequence
from dataclasses import replace

from xbackend.data.media.caption_files import CaptionFiles
from xbackend.data.media.caption_text import TEXT_KEYS, find_caption_key
from xbackend.data.media.columns import ColumnReader
from xbackend.data.media.parts import add_selection, find_selection_keys, lift_nested_selection
from xbackend.data.media.rows import WHOLE_VIDEO, FileMessages, InvalidRowError, MediaRow
from xbackend.data.media.tables import flatten
from xbackend.job.schema import Data

_TABLE_NAME = "the per-file JSON"


def apply_json_sidecars(
    rows: Sequence[MediaRow], caption_files: CaptionFiles, data: Data, warnings: FileMessages
) -> list[MediaRow]:
    """Return `rows` with the split and the part (time span or crop) that their sidecars specify.

    A row uses the JSON file that supplied its caption. Failing that, a row that is not from a manifest or a list uses
    the JSON file beside it. The part is read only from a sidecar that supplied the caption, and only if the row has no
    span yet. Warnings about fields that are not read are added to `warnings`.
    """
    columns = ColumnReader(_TABLE_NAME, data, warnings)
    has_captions_in_json = False

    for row in rows:
        sidecar = caption_files.read_caption_source_json(row.file)
        has_caption = sidecar is not None
        if sidecar is None and row.location is None:
            sidecar = caption_files.read_json_beside(row.file)
        if sidecar is None:
            columns.add(row, {}, read_keys=())
            continue

        values = flatten(sidecar.values)
        # A blank caption field was read too, and merely had no caption.
        read_keys: set[str | None] = {key for key in TEXT_KEYS if not values.get(key)}
        if has_caption:
            has_captions_in_json = True
            read_keys.add(find_caption_key(sidecar.values))

        # Without the caption, the times may well say where the file was cut from a longer one.
        has_part = row.frame_span != WHOLE_VIDEO or row.time_span is not None
        if has_caption and not has_part:
            values = lift_nested_selection(values)
            read_keys.update(find_selection_keys(values))
            try:
                with_part = add_selection(replace(row, location=str(sidecar.path)), values)
                row = replace(with_part, location=row.location)
            except InvalidRowError as error:
                row = replace(row, skip_reason=row.skip_reason or str(error))
        columns.add(row, values, read_keys)

    marked_rows = columns.finish()
    if has_captions_in_json:
        columns.note_unread_columns()
    return marked_rows
