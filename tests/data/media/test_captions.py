"""Tests that captions written by captioning tools and spreadsheets are cleaned, or else reported."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.data.media.files import (
    collect_messages,
    count_trained_files,
    list_trained_captions,
    survey_of,
    write_photos,
    write_texts,
)
from xbackend.data.media.caption_text import extract_captions
from xbackend.data.media.caption_warnings import find_caption_warning
from xbackend.errors import InputError
from xbackend.job.schema import Data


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
        "</s><s><s>a cat</s><pad><pad>",
        "<|begin_of_box|>a cat<|end_of_box|>",
        "\x1b[?25l\x1b[32ma cat\x1b[0m",
        "a.png\ta cat",
    ],
    ids=lambda content: ascii(content)[:40],
)
def test_a_caption_is_taken_out_of_what_a_tool_wrote_around_it(content):
    write_photos("a.png")
    write_texts({"a.txt": content})
    assert list_trained_captions() == ["a cat"]
    assert list_trained_captions(file_rules=1) == [content]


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
        ("I'm sorry, but I can't help with identifying people.", "refusal"),
        ("I can't assist with that.", "refusal"),
        ("Car 0.00 0 -1.5 58 17 61 20", "numbers"),
        ("https://example.com/a.png", "address"),
        ("images/a.png", "name of a file"),
        ('{"3": {"class_type": "KSampler", "inputs": {}}}', "workflow"),
    ],
)
def test_a_file_whose_caption_is_something_else_is_skipped_with_the_cause(content, cause):
    write_photos("a.png")
    write_texts({"a.txt": content})

    files = count_trained_files(default_caption="ohwx")
    messages = collect_messages(default_caption="ohwx")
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
        "I can't help falling in love, neon sign on a wall",
        "I cannot describe how lovely this is, a photo of a lake",
        "Error: 404, glitch art poster",
        "<|ohwx|> a cat",
        "#sunset #beach",
        "<s0><s1> a cat",
        "None of the cats is awake",
    ],
)
def test_a_caption_that_only_resembles_a_tools_output_is_kept(content):
    write_photos("a.png")
    write_texts({"a.txt": content})
    assert list_trained_captions() == [content]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ('{"subject": "a dog", "light": "dim"}', "JSON"),
        ('{"description": "a woman walks", "shot_type": "close-up", "character_name": "Alice"}', "JSON"),
        ('{"description": "a woman walks", "time": "night"}', "JSON"),
        ("photo of [trigger]", "placeholder"),
        ("user\n\nDescribe this image.\nmodel\nA rat.", "looks like"),
        ("caption en\nA hen", "looks like"),
        ("抱歉\uff0c我无法处理这张图片。", "looks like"),
        ("Error: the connection timed out", "looks like"),
        ('{"caption": "A cat on a', "looks like"),
        ("('a cow',)", "looks like"),
        ("ChatCompletionMessage(content='A pig.', role='assistant')", "looks like"),
        ("1girl: 0.99, solo: 0.95", "looks like"),
        ("a cat,0.93", "looks like"),
        ("7", "looks like"),
        ("Error generating caption", "looks like"),
        ("Failed to generate caption", "looks like"),
        ("Caption generation failed.", "looks like"),
        ("No caption available", "looks like"),
        ("Request timed out.", "looks like"),
        ("Connection error.", "looks like"),
        ("Internal Server Error", "looks like"),
        ("Rate limit reached for a model on tokens per min. Please try again in 2s.", "looks like"),
        ("You exceeded your current quota, please check your plan.", "looks like"),
        ("429 Resource has been exhausted", "looks like"),
        ("CUDA out of memory. Tried to allocate 20.00 MiB", "looks like"),
        ("I don't see an image attached. Please upload the image.", "looks like"),
        ("72,25,326,25,326,64,72,64,CORNER SHOP", "looks like"),
        ("gsd:0.146\n2753 2408 2861 2385 2888 2468 2805 2502 plane 0", "looks like"),
        ("WORD START END SCORE\nTHE 0.1 0.2 5.1\nFOX 0.2 0.5 6.0", "looks like"),
        ("a man kicks#a/DET man/NOUN kick/VERB#0.0#0.0", "looks like"),
    ],
)
def test_a_suspicious_caption_is_trained_as_written_with_a_warning(content, warning):
    write_photos("a.png")
    write_texts({"a.txt": content})
    assert list_trained_captions() == [content]
    assert warning in collect_messages()


@pytest.mark.parametrize(
    "lines",
    [
        "b.png\ta dog\na.png\ta cat",
        'image,caption\nb.png,"a dog"\na.png,a cat',
        "b.png#0\ta dog\na.png#0\ta cat",
        "old/b.png: a dog\nold/a.png a cat\nold/gone.png a bird",
        "b|a dog\na|a cat",
        "b: a dog\na: a cat",
        "caption\timage\na dog\tb.png\na cat\ta.png",
        "a dog,b.png\na cat,a.png",
        '{"file": "b.png", "caption": "a dog"}\n{"file": "a.png", "caption": "a cat"}',
    ],
)
def test_captions_that_begin_with_a_files_name_are_matched_by_name(lines):
    write_photos("a.png", "b.png", captioned=False)
    write_texts({"files.txt": "a.png\nb.png", "lines.txt": lines})
    assert list_trained_captions("media/files.txt", captions="media/lines.txt") == ["a cat", "a dog"]


@pytest.mark.parametrize("lines", ["a.png\ta cat\nb.png\ta dog", 'image,caption\na.png,a cat\nb.png,"a dog"'])
def test_a_list_may_have_each_caption_after_its_file(lines):
    write_photos("a.png", "b.png", captioned=False)
    write_texts({"files.txt": lines})
    assert list_trained_captions("media/files.txt") == ["a cat", "a dog"]


def test_captions_of_which_only_some_begin_with_a_name_stop_the_job():
    write_photos("a.png", "b.png", captioned=False)
    write_texts({"files.txt": "a.png\nb.png", "lines.txt": "b.png\ta dog\na cat"})
    with pytest.raises(InputError, match=r"lines\.txt:2: this line names no file"):
        list_trained_captions("media/files.txt", captions="media/lines.txt")


@pytest.mark.parametrize("column", ["caption", "caption_path"])
def test_a_caption_that_is_a_path_is_read_from_that_file(column):
    write_photos("a.png", "b.png", captioned=False)
    write_texts({"metadata.csv": f"path,{column}\na.png,caps/1.txt\nb.png,caps/2.txt", "caps/1.txt": "a cat"})
    assert list_trained_captions(default_caption="ohwx") == ["a cat"]
    assert "b.png is skipped: its caption is the name of a file" in collect_messages()


def test_kohyas_metadata_gives_the_caption_and_then_the_tags():
    write_photos("img/a.png", "img/b.png", "img/c.png", captioned=False)
    metadata = {"a": {"caption": "a cat"}, "/old/img/b.png": {"caption": "a dog", "tags": "grass, sun"}}
    write_texts({"meta_cap.json": json.dumps(metadata)})
    assert list_trained_captions(default_caption="ohwx") == ["a cat", "a dog, grass, sun", "ohwx"]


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
    write_photos("a.png", captioned=False)
    write_texts({name: content})
    with pytest.raises(InputError, match=rf"{name}.* seems to hold"):
        list_trained_captions(default_caption="ohwx")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("captions.json", '{"a.png": "old", "b.png": "of b.png"}'),
        ("metadata.csv", "path,text\na.png,old\nb.png,of b.png"),
        ("a.caption", "old"),
    ],
)
def test_captions_that_disagree_are_reported(name, content):
    write_photos("a.png", "b.png")
    Path("media", name).write_text(content)
    (warning,) = survey_of("media").list_warnings(Data())
    assert warning.startswith(f"1 file(s) ({Path('media/a.png').absolute()}) have")


def test_a_blank_caption_is_missing_or_kept():
    write_photos("a.png", "b.png", captioned=False)
    Path("media/a.txt").write_text("\n")
    assert list_trained_captions(caption_prefix="ohwx") == []
    assert list_trained_captions(caption_prefix="ohwx", empty_captions="keep") == ["ohwx"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("captions/a.txt", "a cat"), ("images/a.tags", "a cat"), ("images/a.json", '{"caption": "a cat", "url": "x"}')],
)
def test_a_caption_in_another_usual_place_wins_over_the_default(name, content):
    write_photos("images/a.png", "images/b.png", captioned=False)
    write_texts({name: content})
    Path("media/images/b.json").write_text('{"width": 160}')
    assert list_trained_captions(default_caption="ohwx") == ["a cat", "ohwx"]
    assert list_trained_captions("media/images", default_caption="ohwx") == ["a cat", "ohwx"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("1_ohwx/a_caption.txt", "a cat"),
        ("1_ohwx/a.txt.txt", "a cat"),
        ("blip/a.txt", "a cat"),
        ("1_ohwx/captions.csv", "file_name,text\na.png,a cat"),
        ("blip.json", '{"1_ohwx/a.png": {"caption": "a cat"}}'),
    ],
)
def test_captions_that_are_not_read_stop_a_job_that_would_replace_them(name, content):
    write_photos("1_ohwx/a.png", captioned=False)
    write_texts({name: content})
    with pytest.raises(InputError, match=rf"{name} seems to hold.*data\.folder_manifests"):
        list_trained_captions()
    assert list_trained_captions(folder_manifests=False) == ["ohwx"]


def test_boxes_and_notes_are_not_reported_as_missed_captions():
    write_photos("images/a.png", "labels/other.png", captioned=False)
    Path("media/labels/a.txt").write_text("0 0.5 0.5 0.2 0.3")
    Path("media/notes.txt").write_text("a.png is the best")
    Path("media/sizes.csv").write_text("file,width\na.png,160")
    assert list_trained_captions(default_caption="ohwx") == ["ohwx", "ohwx"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{\\rtf1\\ansi a cat}", []),
        ("0 0.5 0.5 0.2 0.3\n1 0.1 0.1 0.2 0.3", []),
        ('{"boxes": [[1, 2, 3, 4]]}', []),
        ('<?xml version="1.0"?><annotation/>', []),
        ('{"caption": "a dog"}', ["a dog"]),
        ("['a cat', \"a cat's kitten\"]", ["a cat", "a cat's kitten"]),
        ("[trigger] sits, {red|blue}", ["[trigger] sits, {red|blue}"]),
        ("1984", ["1984"]),
        ('{"subject": "a dog", "light": "dim"}', ['{"subject": "a dog", "light": "dim"}']),
    ],
)
def test_a_file_format_is_not_accepted_as_a_caption(content, expected):
    write_photos("a.png")
    Path("media/a.txt").write_text(content)
    assert list_trained_captions(default_caption="ohwx") == expected


def test_ordinary_captions_get_no_warning():
    captions = ["<s0><s1> a cat", "(masterpiece:1.2), (sharp:1.1)", '"Open", a sign', "a crowd of 1,000", "model\nred"]
    for number, caption in enumerate(captions):
        write_photos(f"{number}.png")
        write_texts({f"{number}.txt": caption})
    assert not list(survey_of("media").list_warnings(Data()))


def test_a_field_that_is_left_out_of_a_caption_in_json_is_reported():
    write_photos("a.png", "b.png")
    write_texts({"a.txt": '```json\n{"caption": "a cat", "type": "sketch"}\n```', "b.txt": '{"tags": ["dog", "sun"]}'})
    assert list_trained_captions() == ["a cat", "dog, sun"]

    (warning,) = survey_of("media").list_warnings(Data())
    assert "a.png) have a caption in JSON whose other fields" in warning


@pytest.mark.parametrize("line", ["a.png\ta cat\t0.9", "a.png| 0| a cat", 'a.png,"a cat",train'])
def test_a_list_of_names_and_captions_with_a_third_column_stops_the_job(line):
    write_photos("a.png", captioned=False)
    write_texts({"files.txt": "a.png", "lines.txt": line})
    with pytest.raises(InputError, match="more than two columns"):
        list_trained_captions("media/lines.txt")
    with pytest.raises(InputError, match="more than two columns"):
        list_trained_captions("media/files.txt", captions="media/lines.txt")


@pytest.mark.parametrize(
    "content",
    [
        "a failed souffle on a plate",
        "a terror bird, painted by trial and error",
        "a speed limit sign, 35mm, f/1.8, 1/250, ISO 100",
        "an AC/DC poster in black/white",
        "3 cats, 2 dogs, 1 bird and 4 fish in 1920x1080",
        "A laptop on a desk shows a connection error. " + "A lamp lights the desk from the left. " * 6,
    ],
    ids=lambda content: content[:30],
)
def test_an_ordinary_caption_with_numbers_or_words_of_failure_gets_no_warning(content):
    write_photos("a.png")
    write_texts({"a.txt": content})
    assert "looks like" not in collect_messages()


def test_a_json_field_that_gives_captions_is_not_called_unread_where_it_is_blank():
    write_photos("a.png", "b.png", captioned=False)
    write_texts(
        {
            "a.png.json": '{"title": "a.png", "description": "Beach day"}',
            "b.png.json": '{"title": "b.png", "description": ""}',
        }
    )
    messages = collect_messages()
    assert "are not read: title" in messages
    assert "description" not in messages


@pytest.mark.parametrize(
    ("lines", "settings"),
    [("a.png", {"captions": "media/prompts.txt"}), ("image,caption\na.png,a dog", {})],
    ids=["names", "names with captions"],
)
def test_the_paths_in_a_list_start_at_the_jobs_folder(lines, settings):
    write_photos("a.png", "cropped/a.png", captioned=False)
    write_texts({"files.txt": lines, "prompts.txt": "a dog"})
    assert list(count_trained_files("media/files.txt", folder="media/cropped", **settings)) == ["cropped/a.png"]


def test_legacy_rules_resolve_a_lists_paths_from_its_own_folder():
    write_photos("a.png", "cropped/a.png")
    write_texts({"files.txt": "a.png"})
    assert list(count_trained_files("media/files.txt", folder="media/cropped", file_rules=1)) == ["a.png"]


@pytest.mark.parametrize("captions", [("a cat", "a pet"), ("a fox's den " * 8 + "in snow", 'a sign: "stop"', "a dog")])
def test_a_list_as_numpy_prints_it_gives_each_caption(captions):
    assert extract_captions(str(np.array(captions, dtype=object))) == captions


@pytest.mark.parametrize(
    "caption",
    [
        "Sure! Here is a caption for the image:\n\na red fox",
        "**Caption:** a red fox",
        "Question: what is in the picture? Answer: a red fox",
        '1. "a red fox"',
    ],
)
def test_a_captioners_framing_gets_a_warning(caption):
    assert "a tool's message" in find_caption_warning(caption)
