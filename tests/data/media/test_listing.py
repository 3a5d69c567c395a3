"""Manifests and lists give the same rows however people and spreadsheets save them."""

import json
import os
from pathlib import Path

import pytest

from xbackend.data.media.listing import MediaLister, Source
from xbackend.errors import InputError
from xbackend.job.schema import Data

CAPTION = 'A cat, "Tom"; naïve'
QUOTED = '"A cat, ""Tom""; naïve"'
EXPECTED = [("clips/a.MP4", (CAPTION,)), ("clips/b.png", ("two",))]
CLEAN_CSV = f"path,text\nclips/a.MP4,{QUOTED}\nclips/b.png,two\n"
RECORDS = [{"file": "clips/a.MP4", "captions": CAPTION}, {"file": "clips/b.png", "captions": ["two"]}]


@pytest.fixture(autouse=True)
def _empty_media_files():
    Path("clips").mkdir()
    for name, _ in EXPECTED:
        Path(name).touch()


def list_files(name, content=None, caption_list=None):
    """Write `content` to the file `name`, if any is given, and return the file and the captions of each row in it."""
    if isinstance(content, str):
        content = content.encode()
    if content is not None:
        Path(name).write_bytes(content)

    source = Source("data.path", Path(name).absolute(), caption_list=Path(caption_list) if caption_list else None)
    rows = MediaLister(Data(), excluded_folders=set()).list_rows(source)
    return [(os.path.relpath(row.file), row.captions) for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", CLEAN_CSV),
        ("m.csv", f"path;text\nclips/a.MP4;{QUOTED}\nclips/b.png;two"),
        ("m.csv", f"sep=;\npath;text;\nclips/a.MP4;{QUOTED};\n;;\nclips/b.png;two;"),
        ("m.tsv", f"path\ttext\nclips/a.MP4\t{CAPTION}\nclips/b.png\ttwo"),
        ("m.csv", "\ufeff" + CLEAN_CSV),
        ("m.csv", CLEAN_CSV.encode("utf-16")),
        ("m.csv", CLEAN_CSV.replace("\n", "\r\n").replace("/", "\\")),
        ("M.CSV", CLEAN_CSV.replace("path,text", " File Name , CAPTION")),
        ("m.csv", CLEAN_CSV.replace("clips/a.MP4", "Clips/A.mp4")),
        ("m.csv", "\n" + CLEAN_CSV.replace("\n", "\n\n,\n")),
        ("m.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("m.JSONL", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)).replace("/", "\\\\").replace("file", "File")),
        ("m.json", json.dumps(RECORDS, indent=2)),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_manifest_reads_like_a_clean_one(name, content):
    assert list_files(name, content) == EXPECTED


def test_list_files_are_matched_by_position():
    Path("prompts.txt").write_text(f"\ufeff{CAPTION}\r\n\r\n two \r\n")
    assert list_files("videos.txt", '\ufeff"clips\\a.mp4"\r\nclips\\b.png\r\n\r\n', "prompts.txt") == EXPECTED
    assert list_files(".") == EXPECTED
    with pytest.raises(InputError, match=r"lists 1 files, but prompts\.txt has 2"):
        list_files("videos.txt", "clips/a.MP4", "prompts.txt")


def test_a_folder_has_its_captions_beside_its_files_or_in_one_json():
    Path("clips/a.TXT").write_text(f"\ufeff{CAPTION}\r\n")
    Path("clips/._a.MP4").touch()
    Path("clips/captions.json").write_text('{"b": ["two"]}')
    assert list_files("clips") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.csv", "path,text\nclips/b.png,a cat, sitting", r"m.csv:2: this row has 3 fields.*double quotes"),
        ("m.csv", 'path,text\nclips/b.png,"a cat\nclips/a.MP4,two', "m.csv:2: the quotes do not match"),
        ("m.csv", 'path,text\nclips/b.png,"a cat\nclips/a.MP4,a nail of 5"', "m.csv:2: a quote is left open"),
        ("m.json", '{"clips/b.png": "two"}', "Save it as captions.json"),
        ("m.csv", CLEAN_CSV.encode("cp1252"), "m.csv:2: this is not UTF-8"),
        ("m.csv", "clips/b.png,two", "no header that names a column of files"),
        ("m.csv", "", "It is empty"),
        ("m.csv", "path,caption,prompt\nclips/b.png,a,b", "Set data.text_key"),
        ("m.jsonl", '\n{"file": "clips\\a.MP4"}', "m.jsonl:2: not valid JSON.*backslash"),
        ("m.xlsx", "PK", "Save it as one of these"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(name, content, cause):
    with pytest.raises(InputError, match=cause):
        list_files(name, content)
