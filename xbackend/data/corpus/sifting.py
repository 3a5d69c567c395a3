"""Telling the data files of a folder from those that only lie beside them."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from xbackend.data.corpus import formats
from xbackend.data.corpus.compression import codec_of
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.formats import FORMAT_ENDINGS, Format, bare_name, ending
from xbackend.data.corpus.placeholders import name_stood_for
from xbackend.data.corpus.walk import Found, members_of, total_size, zipped_names
from xbackend.data.split_names import split_named
from xbackend.errors import InputError

#: Endings that say nothing of a format, as in `part-00000`, `data.jsonl.001` or `wiki.train.raw`.
_VAGUE_ENDING = re.compile(r"|\.(raw|tokens|data|dat|[-_a-z\d]*\d\d+|\d+|(jsonl?|parquet|csv|txt|part)[-_\d]\w*)")
#: What `split`, Spark or WikiExtractor would call a file.
_NAME_OF_A_PART = re.compile(r".*\d.*|x[a-z][a-z]")
_NAMES_OF_METADATA = re.compile(r"metadata|manifest|stat(istic)?s|file_?list|urls", re.IGNORECASE)
#: Data has these names too, so such a file is metadata only if it lacks the text.
_LIKELY_NAMES_OF_METADATA = re.compile(r"meta|index|summary|files|.*[-_.](meta(data)?|stats|index)", re.IGNORECASE)
_DATA_ENDINGS = (*FORMAT_ENDINGS, *formats.ARCHIVE_ENDINGS, *formats.UNREAD_ENDINGS)
_SMALL_BYTES = 1 << 16
_NO_DATA_FORMAT = "not a format that is read"


def unpacked(file: Found, cache: Path) -> list[Found]:
    """The files of a zip archive that has data of its own, and any other file itself."""
    if file.left_out or ending(file.name) not in formats.ARCHIVE_ENDINGS or formats.why_no_data(file.name):
        return [file]
    if _lies_unpacked(file.path):
        file.left_out = "an archive that lies unpacked beside it"
    elif _is_zip_of_other_files(file.path):
        file.left_out = "an archive of files in no format that is read"
    elif file.path.suffix.lower() == ".zip":
        return members_of(file, cache)
    return [file]


def leave_out_placeholders(files: Sequence[Found], *, any_ending: bool) -> None:
    """Leave out cloud placeholders, but raise InputError for one whose missing file would have been read."""
    for file in files:
        name = name_stood_for(file.path)
        if name is None:
            continue
        original = file.path.with_name(name)
        is_data = any_ending or _has_a_vague_name(original) or ending(original) in (*_DATA_ENDINGS, ".bin", ".idx")
        if is_data and not original.exists() and not formats.why_no_data(original):
            raise InputError(
                f"{file.path} stands for {name}, which has not been downloaded. Download it, or delete the placeholder."
            )
        file.left_out = "a placeholder"


def leave_out_other_formats(files: Sequence[Found], reader: Reader) -> None:
    """A name that tells no format is read if it holds records. So is plain text, unless other data outweighs it."""
    vague = []
    for file in files:
        if _has_a_vague_name(file.name):
            vague.append(file)
        elif ending(file.name) not in _DATA_ENDINGS:
            file.left_out = _NO_DATA_FORMAT
    plain = [file for file in vague if not _holds_records(file, reader)]
    for file in plain:
        file.left_out = _NO_DATA_FORMAT
    others = [file for file in files if file.left_out is None]
    series = {_series(file) for file in others}
    parts = [file for file in plain if split_named(file.name.name) or _is_named_like_data(file)]
    has_records = any(_format_by_name(file) is not Format.TEXT for file in others)
    is_the_corpus = not others or (not has_records and total_size(parts) > total_size(others))
    for file in plain:
        if _series(file) in series and total_size([file]):
            raise InputError(f"{file.path} does not begin with a record, as its fellow shards do. Copy it again.")
    for file in parts:
        if is_the_corpus or (split_named(file.name.name) and not has_records):
            file.left_out = None


def _holds_records(file: Found, reader: Reader) -> bool:
    is_compressed = codec_of(file.path) is not None  # It refuses a dangling link, which may have led to shards.
    try:
        return reader.format_of(file.path) is not Format.TEXT
    except InputError:
        if is_compressed or _is_named_like_data(file):
            raise
        return False


def leave_out_descriptions(files: Sequence[Found], reader: Reader) -> None:
    """Files in a format of data that describe the rest. Where there is no rest, or they outweigh it, they are data."""
    has_records = any(_format_by_name(file) is not Format.TEXT and not _is_named_metadata(file) for file in files)
    descriptions = [file for file in files if _is_description(file, reader, has_records=has_records)]
    rest = total_size(files) - total_size(descriptions)
    descriptions = [file for file in descriptions if total_size([file]) <= max(rest, _SMALL_BYTES)]
    if len(descriptions) < len(files):
        for file in descriptions:
            file.left_out = "metadata"
    _leave_out_pages([file for file in files if file.left_out is None])
    _leave_out_small_tables([file for file in files if file.left_out is None], reader)


def _leave_out_pages(files: Sequence[Found]) -> None:
    """Markdown at or above a data set's shards is its card, under whatever name."""
    folders: set[PurePath] = set()
    for file in files:
        form = _format_by_name(file)
        if form in (Format.PARQUET, Format.ARROW) or (form is not Format.TEXT and split_named(bare_name(file.name))):
            folders.update(file.name.parents)
    for file in files:
        if file.split is None and ending(file.name) == ".md" and file.name.parent in folders:
            file.left_out = "a card or licence"


def _leave_out_small_tables(files: Sequence[Found], reader: Reader) -> None:
    """Small tables beside other data list or label it. Large ones are the data, and data.text_key is wrong."""
    tables = [file for file in files if _format_by_name(file) is Format.CSV]
    if not tables or 2 * total_size(tables) >= total_size(files):
        return
    if all(not _is_named_like_a_shard(file) and reader.lacks_text_key(file.path) for file in tables):
        for file in tables:
            file.left_out = f"a table with no column {reader.text_key!r}"


def outweighing_files(files: Sequence[Found]) -> list[Found]:
    """The files in formats that are not read, if they are so much of a folder that they may be its real data."""
    unread = [file for file in files if file.left_out == _NO_DATA_FORMAT]
    if unread and total_size(unread) > total_size([file for file in files if file.left_out is None]):
        return unread
    return []


def _is_description(file: Found, reader: Reader, *, has_records: bool) -> bool:
    if _is_named_metadata(file) and (has_records or _format_by_name(file) is not Format.TEXT):
        return True
    if _LIKELY_NAMES_OF_METADATA.fullmatch(bare_name(file.name)) and reader.lacks_text_key(file.path):
        return True
    if file.path.suffix.lower() != ".json" or _is_named_like_a_shard(file):
        return False
    return reader.is_description(file.path)


def _format_by_name(file: Found) -> Format | None:
    return FORMAT_ENDINGS.get(ending(file.name))


def _has_a_vague_name(name: PurePath) -> bool:
    return _VAGUE_ENDING.fullmatch(ending(name)) is not None or split_named(ending(name)) is not None


def _is_named_like_data(file: Found) -> bool:
    return bool(file.name.suffix or _NAME_OF_A_PART.fullmatch(file.name.name))


def _series(file: Found) -> PurePath:
    """What the shards of one series have in common."""
    return file.name.parent / re.sub(r"\d+", "0", file.name.name)


def _is_named_metadata(file: Found) -> bool:
    return file.split is None and _NAMES_OF_METADATA.fullmatch(bare_name(file.name)) is not None


def _is_named_like_a_shard(file: Found) -> bool:
    name = bare_name(file.name)
    return (split_named(name) is not None and name.isalpha()) or re.search(r"\d$", name) is not None


def _lies_unpacked(archive: Path) -> bool:
    """Whether the archive's content stands beside it, in a folder of its name or as the archive has it."""
    if archive.with_name(bare_name(archive)).exists():
        return True
    names = zipped_names(archive)
    return bool(names) and all((archive.parent / name).exists() for name in names)


def _is_zip_of_other_files(archive: Path) -> bool:
    names = zipped_names(archive)
    return bool(names) and not any(ending(name) in _DATA_ENDINGS or _has_a_vague_name(name) for name in names)
