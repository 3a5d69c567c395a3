"""Folders as people have them: what in them is a sample, how often, and what is said of the rest."""

import collections
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.data.media.files import counting, surveyed, write_video
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import collected_notes


def photos(*names, captioned=True):
    for name in names:
        path = Path("media", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (160, 16), zlib.crc32(name.encode()) >> 8).save(path)
        if captioned:
            path.with_suffix(".txt").write_text(f"of {name}")


def trained(path="media", **data):
    """How often each file comes, and all that is said."""
    with collected_notes() as notes:
        found = surveyed(path, **data)
    files = collections.Counter(os.path.relpath(example.clip.file, "media") for example in found.train)
    return files, "\n".join([*notes, *found.skipped, *found.warnings(Data())])


def captions(path="media", **data):
    return [example.caption for example in surveyed(path, **data).train]


def test_a_numbered_folder_repeats_its_files():
    photos("10_ohwx woman/a.png", "10_ohwx woman/b.png", "1_woman/a.png", "1_woman/b.png")
    files, said = trained()
    assert files.total() == 22
    assert "10_ohwx woman repeats 10 times" in said
    assert trained(repeats=2)[0].total() == 44
    assert trained(["media/10_ohwx woman", "media/1_woman"])[0].total() == 22
    assert trained([{"path": "media/10_ohwx woman", "repeats": 3}])[0].total() == 6
    assert trained(folder_repeats=False)[0].total() == 4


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
def test_a_number_that_is_no_count_repeats_nothing(folders):
    photos(*(f"{folder}/a.png" for folder in folders))
    assert trained()[0].total() == len(folders)


def test_a_file_in_a_numbered_folder_takes_its_words_or_a_caption_file():
    photos("2_1girl/a.png", "2_1girl/b.png", captioned=False)
    Path("media/2_1girl/b.caption").write_text("her own")
    assert captions() == ["1girl", "1girl", "her own", "her own"]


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
def test_masks_and_control_images_are_no_samples(others):
    photos("a.jpg", "b.jpg", *others, captioned=False)
    files, said = trained(default_caption="a photo")
    assert list(files) == ["a.jpg", "b.jpg"]
    assert f"leaving out {len(others)} file(s)" in said


def test_photos_of_masks_and_poses_are_samples():
    photos("faces/1.png", "poses/1.png", "masks/venice.png", "faces/1_mask.png")
    assert trained()[0].total() == 4
    photos("only/masks/1.png", captioned=False)
    assert trained("media/only", default_caption="a mask")[0].total() == 1


@pytest.mark.parametrize(
    "held_out", ["val", "Test", "validation/cats", "val2017", "cats_val", "testset", "valData", "测试集"]
)
def test_a_held_out_folder_is_not_trained_on(held_out):
    photos("cats_train/a.png", "contest/b.png", f"{held_out}/c.png")
    files, said = trained()
    assert list(files) == ["cats_train/a.png", "contest/b.png"]
    assert "held out" in said
    assert list(trained(f"media/{held_out}")[0]) == [f"{held_out}/c.png"]


def test_an_eval_path_inside_the_data_is_not_trained_on():
    photos("a.png", "checks/b.png")
    found = surveyed("media", held_out={"path": "media/checks"})
    assert [example.caption for example in found.train] == ["of a.png"]
    assert [example.caption for example in found.validation] == ["of checks/b.png"]


def test_a_copy_of_a_held_out_file_is_not_trained_on():
    photos("a.png", "b.png")
    Path("checks").mkdir()
    for ending in ("png", "txt"):
        Path(f"checks/copy.{ending}").write_bytes(Path(f"media/b.{ending}").read_bytes())
    assert [example.caption for example in surveyed("media", held_out={"path": "checks"}).train] == ["of a.png"]


def test_a_manifests_splits_are_kept_apart():
    photos("a.png", "b.png", "c.png", captioned=False)
    Path("media/m.csv").write_text("path,text,split\na.png,one,train\nb.png,two,validation\nc.png,three,\n")
    found = surveyed("media/m.csv", held_out={"path": "media/m.csv"})
    assert [example.caption for example in found.train] == ["one", "three"]
    assert [example.caption for example in found.validation] == ["two"]


def test_a_downloaded_data_set_is_read_through_the_manifest_of_its_training_split():
    photos("train/a.png", "train/unlisted.png", "test/a.png", captioned=False)
    for split in ("train", "test"):
        Path("media", split, "metadata.jsonl").write_text(f'{{"file_name": "a.png", "text": "for {split}"}}')
    assert captions(default_caption="none") == ["for train"]
    assert "unlisted.png) that their folder's manifest" in trained()[1]
    assert captions(default_caption="none", folder_manifests=False) == ["none", "none"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("captions.json", '{"a.png": "old", "b.png": "of b.png"}'),
        ("metadata.csv", "path,text\na.png,old\nb.png,of b.png"),
        ("a.caption", "old"),
    ],
)
def test_captions_that_disagree_are_reported(name, content):
    photos("a.png", "b.png")
    Path("media", name).write_text(content)
    (warning,) = surveyed("media").warnings(Data())
    assert warning.startswith(f"1 file(s) ({Path('media/a.png').absolute()}) have")


def test_every_file_is_used_skipped_or_counted():
    photos("a.png", ".b.png", "below/c.png")
    pillow_heif.from_pillow(Image.new("RGB", (160, 16))).save("media/IMG_1.HEIC")
    for name in ("IMG_1.txt", "IMG_2.CR2", "IMG_1.DNG", "stray.txt", "a.json", "Thumbs.db"):
        Path("media", name).write_text("text")
    files, said = trained(subfolders=False)
    assert list(files) == ["IMG_1.HEIC", "a.png"]
    for name in (".b.png", "c.png", "IMG_2.CR2 is skipped", "IMG_1.DNG", "stray.txt", "a.json", "Thumbs.db"):
        assert name in said
    assert surveyed("media", subfolders=False).left_out == 8


@pytest.mark.parametrize("link", ["b.png", "a.txt", "more", "metadata.csv"])
def test_a_dangling_link_is_an_error(link):
    photos("a.png", captioned=False)
    Path("media", link).symlink_to("gone")
    with pytest.raises(InputError, match=f"{link} is a link to gone"):
        surveyed("media", default_caption="a photo")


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
    photos("a.png", "b.png", captioned=False)
    for name, text in texts.items():
        Path("media", name).write_bytes(text.encode("gbk"))
    with pytest.raises(InputError, match=rf"{name}:\d: this is not UTF-8.*data\.encoding"):
        surveyed("media", max_skipped=1)
    assert captions(encoding="gbk") == ["橘色的猫", "山水"]


def test_a_blank_caption_is_missing_or_kept():
    photos("a.png", "b.png", captioned=False)
    Path("media/a.txt").write_text("\n")
    assert captions(caption_prefix="ohwx") == []
    assert captions(caption_prefix="ohwx", empty_captions="keep") == ["ohwx"]


@pytest.mark.parametrize("text", ["山水", "一只猫", "猫"])
def test_a_caption_that_is_valid_utf_8_by_chance_stops_the_job_until_its_encoding_is_named(text):
    photos("a.png")
    Path("media/a.txt").write_bytes(text.encode("gbk"))
    with pytest.raises(InputError, match=r"a\.txt.*data\.encoding"):
        captions()
    assert captions(encoding="gbk") == [text]
    assert captions(encoding="utf-8") == [text.encode("gbk").decode()]


@pytest.mark.parametrize("text", ["«море» и 20 °C, café, η θάλασσα, שָׁלוֹם, 山水", "дома", "lei è qui"])
def test_utf_8_of_any_language_needs_no_setting(text):
    photos("a.png")
    Path("media/a.txt").write_text(text)
    assert captions() == [text]
    assert not list(surveyed("media").warnings(Data()))


@pytest.mark.parametrize(("encoding", "text"), [("gbk", "美丽风景"), ("gbk", "café"), ("cp1252", "thé à la menthe")])
def test_utf_8_among_captions_of_another_encoding_is_not_garbled(encoding, text):
    photos("a.png")
    Path("media/a.txt").write_text(text)
    with pytest.raises(InputError, match=r"a\.txt.*UTF-8.*byte-order mark"):
        captions(encoding=encoding)
    Path("media/a.txt").write_text(text, encoding="utf-8-sig")
    assert captions(encoding=encoding) == [text]


def test_a_path_may_go_up_and_a_manifest_in_a_subfolder_may_name_files_beside_it():
    photos("a.png", "pictures/b.png", captioned=False)
    Path("media/captions.json").write_text('{"a.png": "one"}')
    Path("media/labels").mkdir()
    Path("media/labels/metadata.csv").write_text("path,text\n../pictures/b.png,two")
    assert captions("media/labels/..", default_caption="none") == ["one", "two"]


def textured(name, seed=0):
    Path("media", name).parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 8, 3), np.uint8)
    Image.fromarray(coarse).resize((160, 16)).save(Path("media", name))


@pytest.mark.parametrize(
    ("name", "content"),
    [("captions/a.txt", "a cat"), ("images/a.tags", "a cat"), ("images/a.json", '{"caption": "a cat", "url": "x"}')],
)
def test_a_caption_in_another_usual_place_wins_over_the_default(name, content):
    photos("images/a.png", "images/b.png", captioned=False)
    Path("media", name).parent.mkdir(exist_ok=True)
    Path("media", name).write_text(content)
    Path("media/images/b.json").write_text('{"width": 160}')
    assert captions(default_caption="ohwx") == ["a cat", "ohwx"]
    assert captions("media/images", default_caption="ohwx") == ["a cat", "ohwx"]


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
    photos("1_ohwx/a.png", captioned=False)
    Path("media", name).parent.mkdir(exist_ok=True)
    Path("media", name).write_text(content)
    with pytest.raises(InputError, match=rf"{name} seems to hold.*data\.folder_manifests"):
        captions()
    assert captions(folder_manifests=False) == ["ohwx"]


def test_boxes_and_notes_are_no_captions_that_were_missed():
    photos("images/a.png", "labels/other.png", captioned=False)
    Path("media/labels/a.txt").write_text("0 0.5 0.5 0.2 0.3")
    Path("media/notes.txt").write_text("a.png is the best")
    Path("media/sizes.csv").write_text("file,width\na.png,160")
    assert captions(default_caption="ohwx") == ["ohwx", "ohwx"]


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
def test_a_caption_is_text_and_no_file_format(content, expected):
    photos("a.png")
    Path("media/a.txt").write_text(content)
    assert captions(default_caption="ohwx") == expected


def test_a_mask_is_known_by_its_pixels_whatever_its_folder():
    for seed, name in enumerate(("cats/a.jpg", "dogs/a.jpg")):
        textured(name, seed)
    photos("zones/a.png", "cats/a_fg.png", "logos/b.png", captioned=False)
    assert list(trained(default_caption="a photo")[0]) == ["cats/a.jpg", "dogs/a.jpg", "logos/b.png"]


def test_a_folder_of_masks_is_a_concept_if_its_captions_are_its_own():
    photos("hats/1.png", "masks/1.png", "control/1.png")
    Path("media/control/1.txt").write_text("of hats/1.png")
    assert list(trained()[0]) == ["hats/1.png", "masks/1.png"]


def test_a_count_beside_folders_without_one_stops_the_job_until_it_is_settled():
    photos("101_ObjectCategories/a.png", "other/b.png")
    with pytest.raises(InputError, match=r"101_ObjectCategories.*data\.folder_repeats"):
        trained()
    assert trained(folder_repeats=True)[0].total() == 102
    assert trained(folder_repeats=False)[0].total() == 2


def test_two_pictures_do_not_share_a_caption():
    textured("1.jpg")
    textured("1.png")
    Path("media/1.txt").write_text("a cat")
    assert list(trained()[0]) == ["1.png"]
    textured("1.png", seed=1)
    files, said = trained()
    assert not files
    assert "1.jpg.txt" in said
    Path("media/1.jpg.txt").write_text("a dog")
    assert captions() == ["a dog", "a cat"]


def test_a_live_photo_is_one_sample():
    photos("IMG_1.jpg")
    write_video("media/IMG_1.MOV", counting(24))
    assert list(trained()[0]) == ["IMG_1.jpg"]
    assert list(trained(frames=[5])[0]) == ["IMG_1.MOV"]


def test_check_lists_every_file_and_counts_the_captions_that_are_cut(xb):
    photos("a.png", "b.png", "val/c.png")
    photos("d.png", captioned=False)
    Path("media/b.txt").write_text("word " * 900)
    parts = "\n".join(f'components.{name} = "builtin:random"' for name in ("vae", "text_encoder", "tokenizer"))
    model = f'[model]\nsource = "cogvideox1.5-5b"\n{parts}\n'
    Path("job.toml").write_text(f'{model}[data]\npath = "media"\ncache = "cache"\nframes = [1]\n')
    result = json.loads(xb("check", "job.toml", "--json").out)
    files = {os.path.relpath(entry["file"], "media"): entry for entry in result["media"]}
    assert (files["a.png"]["use"], files["a.png"]["captions"]) == ("training", ["of a.png"])
    assert (files["d.png"]["use"], files["d.png"]["reason"]) == ("skipped", "it has no caption")
    assert files["val/c.png"]["use"] == "left out"
    assert "held out" in files["val/c.png"]["reason"]
    (cut,) = [finding["message"] for finding in result["findings"] if "that is cut" in finding["message"]]
    assert cut.startswith("1 file(s)")
    assert "b.png" in cut


def test_the_first_file_rules_go_by_endings_alone():
    photos("a.png", "test/b.png", "c.tga")
    photos("masks/a.png", "a.jpg", "d.png", captioned=False)
    Image.new("RGB", (160, 16)).save("media/d.png", icc_profile=b"no profile")
    Path("media/d.caption").write_text("unread")
    Path("media/test/b.txt").write_text("['b', 'c']")
    assert captions(default_caption="x", file_rules=1) == ["of a.png", "of a.png", "x", "x", "['b', 'c']"]


def test_the_names_of_splits_can_be_switched_off():
    photos("a.png", "test/b.png")
    assert trained(named_splits=False)[0].total() == 2
