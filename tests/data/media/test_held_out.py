"""Files that a folder, a list or a column holds out are not trained on, and an overlap with training is reported."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.data.media.files import (
    collect_messages,
    count_trained_files,
    list_trained_captions,
    survey_of,
    write_photos,
    write_texts,
    write_textured_photo,
)
from xbackend.job.schema import Data


@pytest.mark.parametrize(
    "texts",
    [
        {"train.txt": "images/a.png", "test.txt": "images/b.png"},
        {"ImageSets/Main/val.txt": "b\n", "ImageSets/Main/trainval.txt": "a\nb\n"},
        {"cat_train.txt": "a  1", "cat_val.txt": "b -1"},
        {"lists/testlist01.txt": "images\\B.PNG 3\r\n"},
        {"valid.lst": "/content/data/images/b.png"},
        {"val.csv": "id,label\nb,3"},
        {"test.json": '[{"image": "b.png"}]'},
        {"splits.json": json.dumps({"train": ["a"], "test": ["b"]})},
        {"splits/train/list.txt": "a.png", "splits/val/list.txt": "b.png"},
        {"train": "a.png", "test": "b.png"},
        {"splits.yaml": "train:\n- a.png\nval:\n- b.png"},
        {"index.csv": "file,fold\na.png,train\nb.png,test"},
        {"index.jsonl": '{"file": "a.png", "split": "train"}\n{"file": "b.png", "split": "val"}'},
        {"metadata.csv": "path\nimages/a.png\nimages/b.png", "test.txt": "b.png"},
        {"metadata.csv": "path,subset\nimages/a.png,train\nimages/b.png,test"},
        {"metadata.csv": "path,is_train\nimages/a.png,1\nimages/b.png,0"},
        {"metadata.csv": "path,is_train\nimages/a.png,1.00E+00\nimages/b.png,0.00E+00"},
        {"metadata.csv": "path,isVal\nimages/a.png,False\nimages/b.png,True"},
        {"metadata.csv": "path,data_type\nimages/a.png,train\nimages/b.png,val"},
        {"metadata.jsonl": '{"path": "images/a.png"}\n{"path": "images/b.png", "meta": {"Split": "test"}}'},
        {"images/a.json": '{"usage": "train"}', "images/b.json": '{"usage": "test"}'},
        {"images/a.json": "not JSON", "images/b.json": '{"split": "test"}'},
        {"val.json": '[{"image": "b.png", "caption": "of images/b.png"}]'},
        {"train.txt": "a.png", "val.json": '[{"image": "b.png", "caption": "in other words"}]'},
    ],
    ids=lambda texts: ascii(texts)[:60],
)
def test_a_file_that_a_list_or_a_table_holds_out_is_not_trained_on(texts):
    write_photos("images/a.png", "images/b.png")
    write_texts(texts)

    files = count_trained_files()
    messages = collect_messages()
    assert list(files) == ["images/a.png"]
    assert "held out" in messages

    validation = survey_of("media", held_out={"path": "media"}).validation
    assert [example.caption for example in validation] == ["of images/b.png"]
    assert count_trained_files(named_splits=False).total() == 2
    assert count_trained_files(file_rules=1).total() == 2


def test_a_list_holds_out_only_the_nearest_file_of_a_name():
    write_photos("cats/1.png", "dogs/1.png", "train/2.png", "test/2.png", "clips/bear/0.png")
    write_texts({"cats/val.txt": "1.png", "test.txt": "2.png", "val.lst": "bear"})
    assert list(count_trained_files()) == ["dogs/1.png", "train/2.png"]


def test_a_list_may_hold_out_a_name_with_commas_and_brackets():
    write_photos("a.png", "cat, asleep [x1].png")
    write_texts({"test.txt": "cat, asleep [x1].png"})
    assert list(count_trained_files()) == ["a.png"]


def test_captions_and_prompts_named_like_a_split_hold_nothing_out():
    write_photos("cat.png", "test.png")
    write_texts({"test.txt": "cat", "val.txt": "cat on a mat\ncat, sitting\na dog"})
    assert count_trained_files().total() == 2


def test_a_file_in_the_lists_of_both_splits_is_held_out_with_a_warning():
    write_photos("a.png", "b.png")
    write_texts({"train.txt": "a.png\nb.png", "val.txt": "b.png"})

    files = count_trained_files()
    messages = collect_messages()
    assert list(files) == ["a.png"]
    assert "b.png) are listed both for training and as held out" in messages


def test_a_file_that_the_list_of_training_files_lacks_is_reported():
    write_photos("1.png", "2.png", "3.png")
    write_texts({"split.json": '{"train": [1], "val": [2]}'})

    files = count_trained_files()
    messages = collect_messages()
    assert list(files) == ["1.png", "3.png"]
    assert "3.png) are trained on, though the folder's list" in messages


def test_a_table_that_names_the_files_and_is_not_read_is_reported():
    write_photos("a.png", "b.png")
    write_texts({"list_eval_partition.txt": "a.png 0\nb.png 2", "a.info.json": '{"filename": "a.png"}'})

    (warning,) = survey_of("media").list_warnings(Data())
    assert "list_eval_partition.txt) name images or videos of their folder, but are not read" in warning


def test_a_training_file_with_a_copy_in_a_held_out_folder_is_reported():
    write_photos("a.png", "b.png", "val/c.png")
    shutil.copy("media/b.png", "media/val/copy.png")

    (warning,) = survey_of("media").list_warnings(Data())
    assert "b.png) are trained on, but have a copy among the held-out files" in warning


def test_a_validation_picture_that_is_a_training_picture_saved_again_is_reported():
    write_textured_photo("train/a.png")
    write_textured_photo("val/other.png", seed=1)
    Image.open("media/train/a.png").resize((320, 32)).save("media/val/again.jpg", quality=95, subsampling=0)

    result = survey_of("media", held_out={"path": "media/val"}, default_caption="a photo")
    (warning,) = result.list_warnings(Data())
    assert warning.startswith("1 file(s)")
    assert "again.jpg) are held out, but look like a file that is trained on" in warning


@pytest.mark.parametrize(
    "held_out", ["val", "Test", "validation/cats", "val2017", "cats_val", "testset", "valData", "测试集"]
)
def test_a_held_out_folder_is_not_trained_on(held_out):
    write_photos("cats_train/a.png", "contest/b.png", f"{held_out}/c.png")
    files = count_trained_files()
    messages = collect_messages()
    assert list(files) == ["cats_train/a.png", "contest/b.png"]
    assert "held out" in messages
    assert list(count_trained_files(f"media/{held_out}")) == [f"{held_out}/c.png"]


def test_an_eval_path_inside_the_data_is_not_trained_on():
    write_photos("a.png", "checks/b.png")
    result = survey_of("media", held_out={"path": "media/checks"})
    assert [example.caption for example in result.train] == ["of a.png"]
    assert [example.caption for example in result.validation] == ["of checks/b.png"]


def test_a_copy_of_a_held_out_file_is_not_trained_on():
    write_photos("a.png", "b.png")
    Path("checks").mkdir()
    for extension in ("png", "txt"):
        Path(f"checks/copy.{extension}").write_bytes(Path(f"media/b.{extension}").read_bytes())
    assert [example.caption for example in survey_of("media", held_out={"path": "checks"}).train] == ["of a.png"]


def test_a_manifests_splits_are_kept_apart():
    write_photos("a.png", "b.png", "c.png", captioned=False)
    Path("media/m.csv").write_text("path,text,split\na.png,one,train\nb.png,two,validation\nc.png,three,\n")
    result = survey_of("media/m.csv", held_out={"path": "media/m.csv"})
    assert [example.caption for example in result.train] == ["one", "three"]
    assert [example.caption for example in result.validation] == ["two"]


def test_a_downloaded_data_set_is_read_through_the_manifest_of_its_training_split():
    write_photos("train/a.png", "train/unlisted.png", "test/a.png", captioned=False)
    for split in ("train", "test"):
        Path("media", split, "metadata.jsonl").write_text(f'{{"file_name": "a.png", "text": "for {split}"}}')
    assert list_trained_captions(default_caption="none") == ["for train"]
    assert "unlisted.png) that their folder's manifest" in collect_messages()
    assert list_trained_captions(default_caption="none", folder_manifests=False) == ["none", "none"]


def test_the_names_of_splits_can_be_switched_off():
    write_photos("a.png", "test/b.png")
    assert count_trained_files(named_splits=False).total() == 2


@pytest.mark.parametrize("column", ["is_valid", "train", "test", "split"])
def test_a_column_that_may_or_may_not_be_about_splits_holds_nothing_out(column):
    write_photos("a.png", "b.png")
    write_texts({"metadata.csv": f"path,{column}\na.png,1\nb.png,0"})
    assert count_trained_files().total() == 2

    (warning,) = survey_of("media").list_warnings(Data())
    assert f"the column {column} " in warning


def test_a_column_of_classes_that_has_the_names_of_splits_holds_nothing_out():
    write_photos("a.png", "b.png", "c.png")
    write_texts({"metadata.csv": "path,label\na.png,train\nb.png,test\nc.png,car"})
    assert count_trained_files().total() == 3


def test_the_json_that_has_a_files_caption_may_hold_it_out():
    write_photos("a.png", "b.png", captioned=False)
    write_texts({"a.json": '{"caption": "a", "split": "train"}', "b.json": '{"caption": "b", "split": "test"}'})
    assert list_trained_captions() == ["a"]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ({"val.txt": "/mnt/other_set/b.png"}, "in another folder"),
        ({"val.txt": "../benchmark/b.png"}, "in another folder"),
        ({"validation.json": '{"data": [{"caption": "a new prompt", "image_path": "b.png"}]}'}, "prompts"),
        ({"val.jsonl": '{"prompt": "of b.png", "image": "b.png", "num_inference_steps": 50}'}, "prompts"),
        ({"validation.csv": 'prompt,image_path\n"a new prompt, at night",b.png'}, "prompts"),
    ],
)
def test_a_list_that_may_mean_something_else_holds_nothing_out(texts, cause):
    write_photos("a.png", "b.png")
    write_texts(texts)
    assert count_trained_files().total() == 2

    (warning,) = survey_of("media").list_warnings(Data())
    assert "b.png) are trained on" in warning
    assert cause in warning


def test_a_list_from_another_machine_is_known_by_the_name_of_the_data_folder():
    write_photos("a.png", "b.png")
    write_texts({"val.txt": "D:\\sets\\Media\\b.png"})
    assert list(count_trained_files()) == ["a.png"]


def test_a_split_column_holds_rows_out_though_it_leaves_some_unassigned():
    write_photos("a.jpg", "b.jpg", "c.jpg", captioned=False)
    Path("media/metadata.csv").write_text("file_name,text,kind\na.jpg,one,not_set\nb.jpg,two,train\nc.jpg,three,val\n")
    assert sorted(list_trained_captions()) == ["one", "two"]
