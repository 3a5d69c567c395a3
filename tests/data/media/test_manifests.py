"""Tests the span and the crop that a manifest's row selects, and the reports about unread columns."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.data.media.files import (
    numbered_frames,
    read_frame_numbers,
    survey_of,
    write_video,
)
from xbackend.data.media.decode import read_clip
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import collected_notes


@pytest.fixture(autouse=True)
def _video_of_4_seconds():
    write_video("a.mp4", numbered_frames(64), fps=16)


def survey_manifest_rows(*rows, **data):
    """Survey a manifest whose rows name a.mp4 and a caption, and have the columns of `rows` on top."""
    records = [{"path": "a.mp4", "text": "a scene"} | row for row in rows]
    Path("m.json").write_text(json.dumps(records))
    return survey_of("m.json", **data)


@pytest.mark.parametrize("fps", ["source", 16])
@pytest.mark.parametrize(
    "part",
    [
        {"start_time": 2, "end_time": 4.03},
        {"start_sec": "2.0", "end_sec": float("nan")},
        {"start_time": "2,0", "end_time": "4E+00"},
        {"start_time": 2, "duration": 2},
        {"start_ms": 2000, "end_ms": 4000},
        {"start": "00:00:02.000", "end": "0:04"},
        {"cut": [32, 64]},
        {"cut": "[32, 64]"},
        {"meta": {"start_time": 2.0, "end_time": 4.0}},
        {"start_frame": 32, "meta": {"start_time": 1.0}},
    ],
    ids=str,
)
def test_a_row_selects_its_span_in_frames_or_in_time(part, fps):
    (example,) = survey_manifest_rows(part, fps=fps).train
    assert read_frame_numbers(read_clip(example.clip)) == [32, 33, 34, 35, 36]


@pytest.mark.parametrize(("part", "fps"), [({"start_time": 4}, "source"), ({"start_frame": 8}, 16)], ids=str)
def test_a_part_is_found_at_a_variable_rate(part, fps):
    times_at_2_fps = np.arange(8) / 2
    times_at_16_fps = 4 + np.arange(56) / 16
    write_video("a.mp4", numbered_frames(64), times=[*times_at_2_fps, *times_at_16_fps])

    (example,) = survey_manifest_rows(part, fps=fps).train
    assert read_frame_numbers(read_clip(example.clip))[:3] == [8, 9, 10]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"start": 32, "end": 64}], "frames or seconds.*start_frame.*start_time"),
        ([{"timestamps": [0, 2]}, {"timestamps": [2, 4]}], "differ in timestamps"),
    ],
)
def test_a_span_with_an_unknown_unit_or_column_stops_the_job(rows, cause):
    with pytest.raises(InputError, match=cause):
        survey_manifest_rows(*rows)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"start_frame": 30, "end_frame": 500}, "ends at frame 500, but it has 64"),
        ({"start_time": 1, "end_time": 30}, "ends at 30 s, but it lasts 4"),
        ({"start_frame": "soon"}, "start_frame is 'soon'"),
        ({"text": float("nan")}, "no caption"),
        ({"text": 3}, "a caption must be text"),
        ({"cut": [0, 64], "crop": [0, 500, 0, 16]}, "crop"),
    ],
    ids=str,
)
def test_a_bad_row_is_skipped_alone(row, reason):
    result = survey_manifest_rows({}, row)
    assert len(result.train) == 1
    assert reason in result.skip_messages[0]


def test_a_file_that_was_cut_to_its_part_already_is_taken_whole():
    (example,) = survey_manifest_rows({"start_time": 100, "end_time": 104}).train
    assert read_frame_numbers(read_clip(example.clip))[0] == 0


def test_the_crop_of_open_sora_plan_is_applied():
    frames = np.zeros((8, 32, 320, 3), np.uint8)
    frames[:, 16:, 160:] = numbered_frames(8)
    write_video("a.mp4", frames)
    cropped, whole = survey_manifest_rows({"cut": [2, 8], "crop": [160, 320, 16, 32]}, {"cut": [2, 8]}).train
    assert read_frame_numbers(read_clip(cropped.clip)) == [2, 3, 4, 5, 6]
    assert cropped.clip.content_key != whole.clip.content_key


def test_columns_that_are_not_read_are_named():
    with collected_notes() as notes:
        result = survey_manifest_rows({"aesthetic": 5, "conditioning_image": "c.png"})
    assert "aesthetic" in "".join(notes)
    assert "conditioning_image" in next(result.list_warnings(Data()))


def test_a_folder_is_read_through_its_parquet_manifest():
    Path("media").mkdir()
    Image.new("RGB", (160, 16)).save("media/a.png")
    pq.write_table(pa.table({"file_name": ["a.png"], "text": ["a cat"]}), "media/metadata.parquet")
    assert [example.caption for example in survey_of("media", default_caption="ohwx").train] == ["a cat"]


def test_a_blank_line_that_may_shift_the_captions_stops_the_job():
    Path("videos.txt").write_text("a.mp4\na.mp4\na.mp4\n")
    Path("prompts.txt").write_text("cat\n\ndog\nwrapped\n")
    with pytest.raises(InputError, match=r"prompts\.txt:2: this line is blank"):
        survey_of("videos.txt", captions="prompts.txt")
    Path("videos.txt").write_text("a.mp4\n\na.mp4\na.mp4\n")
    assert len(survey_of("videos.txt", captions="prompts.txt").train) == 3


def test_the_json_that_has_a_videos_caption_names_its_part():
    Path("a.json").write_text('{"caption": "a scene", "start_time": 2, "end_time": 4, "shot": "wide"}')
    with collected_notes() as notes:
        (example,) = survey_of(".").train
    assert read_frame_numbers(read_clip(example.clip))[0] == 32
    assert "are not read: shot" in "".join(notes)


def test_a_time_that_may_be_about_something_else_is_reported_and_not_applied():
    Path("a.txt").write_text("a scene")
    Path("a.json").write_text('{"start_time": 2}')

    for result in (survey_of("."), survey_manifest_rows({"audio": {"start_time": 2}})):
        assert read_frame_numbers(read_clip(result.train[0].clip))[0] == 0
        assert "start_time" in next(result.list_warnings(Data()))


def test_two_captions_of_a_video_may_differ_in_when_they_were_written():
    rows = [{"text": f"scene {number}", "meta": {"timestamp": number}} for number in (1, 2)]
    assert len(survey_manifest_rows(*rows).train) == 2


def test_an_empty_held_out_span_removes_no_training_row():
    write_video("b.mp4", numbered_frames(32), fps=16)
    Path("val.json").write_text(json.dumps([{"path": "a.mp4", "text": "empty", "start_frame": 0, "end_frame": 0}]))

    result = survey_manifest_rows({}, {"path": "b.mp4"}, held_out={"path": "val.json"})
    assert [Path(example.clip.file).name for example in result.train] == ["a.mp4", "b.mp4"]
