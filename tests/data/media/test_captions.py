"""Captions as captioners, generators and spreadsheets leave them give the right text, or are reported."""

import json
from pathlib import Path

import pytest

from tests.data.media.files import counting, surveyed, write_video
from tests.data.media.test_folders import captions, photos, trained
from tests.data.media.test_held_out import write_texts
from xbackend.errors import InputError


@pytest.mark.parametrize(
    "content",
    [
        "a cat <lora:x:0.8>\nNegative prompt: ugly,\nblurry\nSteps: 20, Sampler: Euler a, CFG scale: 7, Seed: 1",
        "a cat\nSteps: 20, Sampler: Euler a",
        "<think>The user wants a caption.</think>\na cat",
        "Let me look.\n</think>\n\n<answer>a cat</answer>",
        "USER: <image>\nDescribe it. ASSISTANT: a cat</s>",
        "<|im_start|>user\nDescribe it.<|im_end|>\n<|im_start|>assistant\na cat<|im_end|>",
        "{'<MORE_DETAILED_CAPTION>': 'a cat'}",
        '[{"generated_text": "a cat"}]',
        '```json\n{"caption": "a cat"}\n```',
        '{"file_name": "a.png", "caption": "a cat", "score": 0.9}',
        '{"id": "x", "choices": [{"message": {"role": "assistant", "content": "<think>Hm.</think>a cat"}}]}',
        '{"model": "llava", "response": "a cat", "done": true}',
        "b'a cat'",
        "a.png\ta cat",
    ],
    ids=lambda content: ascii(content)[:40],
)
def test_a_caption_is_taken_out_of_what_a_tool_wrote_around_it(content):
    photos("a.png")
    write_texts({"a.txt": content})
    assert captions() == ["a cat"]
    assert captions(file_rules=1) == [content]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("#N/A", "spreadsheet"),
        ("#NAME?", "spreadsheet"),
        ("1\n00:00:00,000 --> 00:00:02,000\nHello there", "subtitles"),
        ("WEBVTT\n\n00:00.000 --> 00:02.000\nHello", "subtitles"),
        ("<think>The user wants", "reasoning"),
        ('{"error": {"message": "Rate limit reached"}}', "error message"),
        ("Error code: 429 - too many requests", "error message"),
        ("I'm sorry, but I can't describe this image.", "refusal"),
        ("Car 0.00 0 -1.5 58 17 61 20", "numbers"),
        ("https://example.com/a.png", "address"),
        ("images/a.png", "name of a file"),
        ('{"3": {"class_type": "KSampler", "inputs": {}}}', "workflow"),
    ],
)
def test_a_file_whose_caption_is_something_else_is_skipped_with_the_cause(content, cause):
    photos("a.png")
    write_texts({"a.txt": content})

    files, messages = trained(default_caption="ohwx")
    assert not files
    assert cause in messages


@pytest.mark.parametrize(
    "content",
    [
        "Steps: 20 of them, up a hill",
        "a shop assistant: smiling",
        "I can't believe it's not butter, a tub",
        "Error 404 page on a laptop",
        "a screenshot of readme.txt",
        "#sunset #beach",
        "<s0><s1> a cat",
        "None of the cats is awake",
    ],
)
def test_a_caption_that_only_resembles_a_tools_output_is_kept(content):
    photos("a.png")
    write_texts({"a.txt": content})
    assert captions() == [content]


@pytest.mark.parametrize(
    ("content", "warning"), [('{"subject": "a dog", "light": "dim"}', "JSON"), ("photo of [trigger]", "placeholder")]
)
def test_a_doubtful_caption_is_trained_as_written_with_a_warning(content, warning):
    photos("a.png")
    write_texts({"a.txt": content})
    assert captions() == [content]
    assert warning in trained()[1]


@pytest.mark.parametrize(
    "lines",
    [
        "b.png\ta dog\na.png\ta cat",
        'image,caption\nb.png,"a dog"\na.png,a cat',
        "b.png#0\ta dog\na.png#0\ta cat",
        "old/b.png: a dog\nold/a.png a cat\nold/gone.png a bird",
        "b|a dog\na|a cat",
        "b: a dog\na: a cat",
        '{"file": "b.png", "caption": "a dog"}\n{"file": "a.png", "caption": "a cat"}',
    ],
)
def test_captions_that_begin_with_a_files_name_are_matched_by_name(lines):
    photos("a.png", "b.png", captioned=False)
    write_texts({"files.txt": "a.png\nb.png", "lines.txt": lines})
    assert captions("media/files.txt", captions="media/lines.txt") == ["a cat", "a dog"]


@pytest.mark.parametrize("lines", ["a.png\ta cat\nb.png\ta dog", 'image,caption\na.png,a cat\nb.png,"a dog"'])
def test_a_list_may_have_each_caption_after_its_file(lines):
    photos("a.png", "b.png", captioned=False)
    write_texts({"files.txt": lines})
    assert captions("media/files.txt") == ["a cat", "a dog"]


def test_captions_of_which_only_some_begin_with_a_name_stop_the_job():
    photos("a.png", "b.png", captioned=False)
    write_texts({"files.txt": "a.png\nb.png", "lines.txt": "b.png\ta dog\na cat"})
    with pytest.raises(InputError, match=r"lines\.txt:2: this line names no file"):
        captions("media/files.txt", captions="media/lines.txt")


@pytest.mark.parametrize("column", ["caption", "caption_path"])
def test_a_caption_that_is_a_path_is_read_from_that_file(column):
    photos("a.png", "b.png", captioned=False)
    write_texts({"metadata.csv": f"path,{column}\na.png,caps/1.txt\nb.png,caps/2.txt", "caps/1.txt": "a cat"})
    assert captions(default_caption="ohwx") == ["a cat"]
    assert "b.png is skipped: its caption is the name of a file" in trained()[1]


def test_kohyas_metadata_gives_the_caption_and_then_the_tags():
    photos("img/a.png", "img/b.png", "img/c.png", captioned=False)
    metadata = {"a": {"caption": "a cat"}, "/old/img/b.png": {"caption": "a dog", "tags": "grass, sun"}}
    write_texts({"meta_cap.json": json.dumps(metadata)})
    assert captions(default_caption="ohwx") == ["a cat", "a dog, grass, sun", "ohwx"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("blip.json", '{"a": {"caption": "a cat"}}'),
        ("a.md", "a cat"),
        ("captions.xlsx", "PK"),
        ("prompts.tsv", "a\ta cat"),
        ("a.json", '{"short_caption": "a cat", "long_caption": "a big cat"}'),
        ("metadata.csv", "path,blip_caption\na.png,a cat"),
    ],
)
def test_the_default_caption_does_not_replace_one_that_is_not_read(name, content):
    photos("a.png", captioned=False)
    write_texts({name: content})
    with pytest.raises(InputError, match=rf"{name}.* seems to hold"):
        captions(default_caption="ohwx")


@pytest.mark.parametrize("thumbnail", ["a.webp", "a.mp4.jpg", "a-poster.jpg"])
def test_the_thumbnail_of_a_video_is_left_out(thumbnail):
    photos(thumbnail, captioned=False)
    write_video("media/a.mp4", counting(8))
    write_texts({"a.txt": "a cat"})

    found = surveyed("media", frames=[5])
    assert not found.skipped
    assert "thumbnail" in found.left_out_files[str(Path("media", thumbnail).absolute())]


def test_a_download_of_yt_dlp_trains_on_its_video_alone():
    photos("a.webp", captioned=False)
    write_video("media/a.mp4", counting(8))
    write_texts({"a.info.json": '{"filename": "a.mp4", "automatic_captions": {}, "description": "Subscribe!"}'})
    assert list(trained(default_caption="ohwx")[0]) == ["a.mp4"]
