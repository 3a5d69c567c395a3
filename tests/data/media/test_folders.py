"""Folders as people have them: what in them is a sample, how often, and what is said of the rest."""

import collections
import os
import zlib
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from tests.data.media.files import surveyed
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
    [["2024_trip"], ["01_intro", "10_outro"], ["1_a", "2_b", "3_c"], ["12_25_2023"], ["512_px"], ["DCIM/101_NIKON"]],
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


@pytest.mark.parametrize("held_out", ["val", "Test", "validation/cats", "val2017", "cats_val"])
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
        {"a.txt": "山水", "b.txt": "橘色的猫"},
        {"captions.json": '{"a.png": "山水", "b.png": "橘色的猫"}'},
        {"metadata.csv": "path,text\na.png,山水\nb.png,橘色的猫"},
        {"videos.txt": "a.png\nb.png", "prompts.txt": "山水\n橘色的猫"},
    ],
    ids=lambda texts: next(iter(texts)),
)
def test_captions_in_another_encoding_stop_the_job_until_it_is_named(texts):
    photos("a.png", "b.png", captioned=False)
    for name, text in texts.items():
        Path("media", name).write_bytes(text.encode("gbk"))
    with pytest.raises(InputError, match=rf"{name}:\d: this is not UTF-8.*data\.encoding"):
        surveyed("media", max_skipped=1)
    assert captions(encoding="gbk") == ["山水", "橘色的猫"]


def test_a_blank_caption_is_missing_or_kept():
    photos("a.png", "b.png", captioned=False)
    Path("media/a.txt").write_text("\n")
    assert captions(caption_prefix="ohwx") == []
    assert captions(caption_prefix="ohwx", empty_captions="keep") == ["ohwx"]


def test_captions_that_are_valid_utf_8_by_chance_are_reported():
    texts = ["山水".encode("gbk"), "一只猫".encode("gbk"), "«море» и 20 °C, café, η θάλασσα, שָׁלוֹם, 山水".encode()]
    photos("0.png", "1.png", "2.png")
    for number, text in enumerate(texts):
        Path(f"media/{number}.txt").write_bytes(text)
    (warning,) = surveyed("media").warnings(Data())
    assert warning.startswith("2 file(s)")
    assert "data.encoding" in warning


def test_a_path_may_go_up_and_a_manifest_in_a_subfolder_may_name_files_beside_it():
    photos("a.png", "pictures/b.png", captioned=False)
    Path("media/captions.json").write_text('{"a.png": "one"}')
    Path("media/labels").mkdir()
    Path("media/labels/metadata.csv").write_text("path,text\n../pictures/b.png,two")
    assert captions("media/labels/..", default_caption="none") == ["one", "two"]
