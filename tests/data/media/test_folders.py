"""Tests which files in a folder are trained on, how often they repeat, and how the others are reported."""

import json
import os
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from tests.data.media.files import (
    collect_messages,
    count_trained_files,
    list_trained_captions,
    numbered_frames,
    random_components,
    survey_of,
    write_photos,
    write_texts,
    write_textured_photo,
    write_video,
)
from xbackend.errors import InputError


def test_a_numbered_folder_repeats_its_files():
    write_photos("10_ohwx woman/a.png", "10_ohwx woman/b.png", "1_woman/a.png", "1_woman/b.png")
    files = count_trained_files()
    messages = collect_messages()
    assert files.total() == 22
    assert "10_ohwx woman repeats 10 times" in messages
    assert count_trained_files(repeats=2).total() == 44
    assert count_trained_files(["media/10_ohwx woman", "media/1_woman"]).total() == 22
    assert count_trained_files([{"path": "media/10_ohwx woman", "repeats": 3}]).total() == 6
    assert count_trained_files(folder_repeats=False).total() == 4


@pytest.mark.parametrize(
    "folders",
    [
        ["2024_trip"],
        ["01_intro", "10_outro"],
        ["1_a", "2_b", "3_c"],
        ["12_25_2023"],
        ["512_px"],
        ["DCIM/101_NIKON"],
        ["24_fps", "50_mm"],
    ],
    ids=str,
)
def test_a_date_size_or_ordinal_in_a_folder_name_is_not_a_repeat_count(folders):
    write_photos(*(f"{folder}/a.png" for folder in folders))
    assert count_trained_files().total() == len(folders)


def test_a_file_in_a_numbered_folder_takes_its_words_or_a_caption_file():
    write_photos("2_1girl/a.png", "2_1girl/b.png", captioned=False)
    Path("media/2_1girl/b.caption").write_text("her own")
    assert list_trained_captions() == ["1girl", "1girl", "her own", "her own"]


@pytest.mark.parametrize(
    "others",
    [
        ["masks/a.png", "masks/b.png", "control/a.png", "control/b.png"],
        ["Mask/0001.png", "conditioning_images/a_0.png"],
        ["a-masklabel.png", "b_mask.png", "b.depth.png"],
        ["depth_maps/a.png", "alpha/b.jpg.png"],
        ["SegmentationClass/a.png", "Annotations/a.png", "labels/b.png", "ctrl/b.png", "a.jpg.mask.png"],
    ],
    ids=str,
)
def test_masks_and_control_images_are_not_trained_on(others):
    write_photos("a.jpg", "b.jpg", *others, captioned=False)
    files = count_trained_files(default_caption="a photo")
    messages = collect_messages(default_caption="a photo")
    assert list(files) == ["a.jpg", "b.jpg"]
    assert f"leaving out {len(others)} file(s)" in messages


def test_photos_of_masks_and_poses_are_samples():
    write_photos("faces/1.png", "poses/1.png", "masks/venice.png", "faces/1_mask.png")
    assert count_trained_files().total() == 4
    write_photos("only/masks/1.png", captioned=False)
    assert count_trained_files("media/only", default_caption="a mask").total() == 1


def test_every_file_is_used_skipped_or_counted():
    write_photos("a.png", ".b.png", "below/c.png")
    pillow_heif.from_pillow(Image.new("RGB", (160, 16))).save("media/IMG_1.HEIC")
    for name in ("IMG_1.txt", "IMG_2.CR2", "IMG_1.DNG", "stray.txt", "a.json", "Thumbs.db"):
        Path("media", name).write_text("text")
    files = count_trained_files(subfolders=False)
    messages = collect_messages(subfolders=False)
    assert list(files) == ["IMG_1.HEIC", "a.png"]
    for name in (".b.png", "c.png", "IMG_2.CR2 is skipped", "IMG_1.DNG", "stray.txt", "a.json", "Thumbs.db"):
        assert name in messages
    assert len(survey_of("media", subfolders=False).left_out_files) == 8


@pytest.mark.parametrize("link", ["b.png", "a.txt", "more", "metadata.csv"])
def test_a_dangling_link_is_an_error(link):
    write_photos("a.png", captioned=False)
    Path("media", link).symlink_to("gone")
    with pytest.raises(InputError, match=f"{link} is a link to gone"):
        survey_of("media", default_caption="a photo")


def test_a_path_may_go_up_and_a_manifest_in_a_subfolder_may_name_files_beside_it():
    write_photos("a.png", "pictures/b.png", captioned=False)
    Path("media/captions.json").write_text('{"a.png": "one"}')
    Path("media/labels").mkdir()
    Path("media/labels/metadata.csv").write_text("path,text\n../pictures/b.png,two")
    assert list_trained_captions("media/labels/..", default_caption="none") == ["one", "two"]


def test_a_mask_is_known_by_its_pixels_whatever_its_folder():
    write_textured_photo("cats/a.jpg", seed=0)
    write_textured_photo("dogs/a.jpg", seed=1)
    write_photos("zones/a.png", "cats/a_fg.png", "logos/b.png", captioned=False)
    assert list(count_trained_files(default_caption="a photo")) == ["cats/a.jpg", "dogs/a.jpg", "logos/b.png"]


def test_a_folder_named_masks_is_trained_on_if_its_captions_are_distinct():
    write_photos("hats/1.png", "masks/1.png", "control/1.png")
    Path("media/control/1.txt").write_text("of hats/1.png")
    assert list(count_trained_files()) == ["hats/1.png", "masks/1.png"]


def test_mixing_numbered_and_plain_folders_requires_setting_folder_repeats():
    write_photos("101_ObjectCategories/a.png", "other/b.png")
    with pytest.raises(InputError, match=r"101_ObjectCategories.*data\.folder_repeats"):
        count_trained_files()
    assert count_trained_files(folder_repeats=True).total() == 102
    assert count_trained_files(folder_repeats=False).total() == 2


def test_two_pictures_do_not_share_a_caption():
    # One picture in two formats is one sample.
    write_textured_photo("1.jpg")
    write_textured_photo("1.png")
    write_texts({"1.txt": "a cat"})
    assert list(count_trained_files()) == ["1.png"]

    write_textured_photo("1.png", seed=1)
    assert not count_trained_files()
    assert "1.jpg.txt" in collect_messages()

    write_texts({"1.jpg.txt": "a dog"})
    assert list_trained_captions() == ["a dog", "a cat"]


def test_a_live_photo_is_one_sample():
    write_photos("IMG_1.jpg")
    write_video("media/IMG_1.MOV", numbered_frames(24))
    assert list(count_trained_files()) == ["IMG_1.jpg"]
    assert list(count_trained_files(frames=[5])) == ["IMG_1.MOV"]


def test_check_lists_every_file_and_counts_the_captions_that_are_cut(xb):
    write_photos("a.png", "b.png", "val/c.png")
    write_photos("d.png", captioned=False)
    write_texts({"b.txt": "word " * 900})
    components = random_components("vae", "text_encoder", "tokenizer")
    model = f'[model]\nsource = "cogvideox1.5-5b"\n{components}\n'
    Path("job.toml").write_text(f'{model}[data]\npath = "media"\ncache = "cache"\nframes = [1]\n')

    report = json.loads(xb("check", "job.toml", "--json").out)
    files = {os.path.relpath(entry["file"], "media"): entry for entry in report["media"]}
    assert files["a.png"]["use"] == "training"
    assert files["a.png"]["captions"] == ["of a.png"]
    assert files["d.png"]["use"] == "skipped"
    assert files["d.png"]["reason"] == "it has no caption"
    assert files["val/c.png"]["use"] == "left out"
    assert "held out" in files["val/c.png"]["reason"]

    messages = [finding["message"] for finding in report["findings"]]
    (cut_warning,) = [message for message in messages if "that is cut" in message]
    assert cut_warning.startswith("1 file(s)")
    assert "b.png" in cut_warning


def test_legacy_rules_choose_files_by_extension_alone():
    write_photos("a.png", "test/b.png", "c.tga")
    write_photos("masks/a.png", "a.jpg", "d.png", captioned=False)
    Image.new("RGB", (160, 16)).save("media/d.png", icc_profile=b"no profile")
    Path("media/d.caption").write_text("unread")
    Path("media/test/b.txt").write_text("['b', 'c']")
    assert list_trained_captions(default_caption="x", file_rules=1) == ["of a.png", "of a.png", "x", "x", "['b', 'c']"]


@pytest.mark.parametrize("thumbnail", ["a.webp", "a.mp4.jpg", "a-poster.jpg"])
def test_the_thumbnail_of_a_video_is_left_out(thumbnail):
    write_photos(thumbnail, captioned=False)
    write_video("media/a.mp4", numbered_frames(8))
    write_texts({"a.txt": "a cat"})

    result = survey_of("media", frames=[5])
    assert not result.skip_messages
    assert "thumbnail" in result.left_out_files[str(Path("media", thumbnail).absolute())]


def test_a_download_of_yt_dlp_trains_on_its_video_alone():
    write_photos("a.webp", captioned=False)
    write_video("media/a.mp4", numbered_frames(8))
    write_texts({"a.info.json": '{"filename": "a.mp4", "automatic_captions": {}, "description": "Subscribe!"}'})
    assert list(count_trained_files(default_caption="ohwx")) == ["a.mp4"]


@pytest.mark.parametrize("videos", [["a.mov"], ["a.mov", "a.mp4"], ["a.mkv", "a.mov"]], ids=str)
def test_a_png_beside_a_short_mov_is_its_thumbnail_in_a_job_without_images(videos):
    write_photos("a.png", captioned=False)
    for video in videos:
        write_video(f"media/{video}", numbered_frames(24))

    result = survey_of("media", frames=[5], default_caption="a cat")
    assert not result.skip_messages
    assert "thumbnail" in result.left_out_files[str(Path("media/a.png").absolute())]


def test_a_picture_is_not_left_out_as_the_copy_of_one_that_is_left_out():
    Path("media").mkdir(exist_ok=True)
    for name, width, level in [("a.png", 192, 100), ("a.bmp", 176, 103), ("a.tif", 160, 106)]:
        Image.new("RGB", (width, 64), (level, level, level)).save(f"media/{name}")

    assert sorted(count_trained_files(default_caption="grey")) == ["a.png", "a.tif"]
