"""Captions in another encoding than UTF-8 are read right, or stop the job. They are never garbled."""

from pathlib import Path

import pytest

from tests.data.media.files import (
    list_trained_captions,
    survey_of,
    write_photos,
)
from xbackend.errors import InputError
from xbackend.job.schema import Data


@pytest.mark.parametrize(
    "texts",
    [
        {"b.txt": "山水", "a.txt": "橘色的猫"},
        {"captions.json": '{"a.png": "橘色的猫", "b.png": "山水"}'},
        {"metadata.csv": "path,text\na.png,橘色的猫\nb.png,山水"},
        {"videos.txt": "a.png\nb.png", "prompts.txt": "橘色的猫\n山水"},
    ],
    ids=lambda texts: next(iter(texts)),
)
def test_captions_in_another_encoding_stop_the_job_until_it_is_named(texts):
    write_photos("a.png", "b.png", captioned=False)
    for name, text in texts.items():
        Path("media", name).write_bytes(text.encode("gbk"))

    last_name = list(texts)[-1]
    with pytest.raises(InputError, match=rf"{last_name}:\d: this is not UTF-8.*data\.encoding"):
        survey_of("media", max_skipped=1)
    assert list_trained_captions(encoding="gbk") == ["橘色的猫", "山水"]


@pytest.mark.parametrize("text", ["山水", "一只猫", "猫"])
def test_a_caption_that_is_valid_utf_8_by_chance_stops_the_job_until_its_encoding_is_named(text):
    write_photos("a.png")
    Path("media/a.txt").write_bytes(text.encode("gbk"))
    with pytest.raises(InputError, match=r"a\.txt.*data\.encoding"):
        list_trained_captions()
    assert list_trained_captions(encoding="gbk") == [text]
    assert list_trained_captions(encoding="utf-8") == [text.encode("gbk").decode()]


@pytest.mark.parametrize("text", ["«море» и 20 °C, café, η θάλασσα, שָׁלוֹם, 山水", "дома", "lei è qui"])
def test_utf_8_of_any_language_needs_no_setting(text):
    write_photos("a.png")
    Path("media/a.txt").write_text(text)
    assert list_trained_captions() == [text]
    assert not list(survey_of("media").list_warnings(Data()))


@pytest.mark.parametrize(("encoding", "text"), [("gbk", "美丽风景"), ("gbk", "café"), ("cp1252", "thé à la menthe")])
def test_utf_8_among_captions_of_another_encoding_is_not_garbled(encoding, text):
    write_photos("a.png")
    Path("media/a.txt").write_text(text)
    with pytest.raises(InputError, match=r"a\.txt.*UTF-8.*byte-order mark"):
        list_trained_captions(encoding=encoding)
    Path("media/a.txt").write_text(text, encoding="utf-8-sig")
    assert list_trained_captions(encoding=encoding) == [text]
