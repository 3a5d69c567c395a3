"""Files that a list, a table or a column holds out are not trained on, and an overlap with training is reported."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.data.media.files import surveyed
from tests.data.media.test_folders import photos, textured, trained
from xbackend.job.schema import Data


def write_texts(texts):
    for name, content in texts.items():
        path = Path("media", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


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
        {"metadata.csv": "path,isValid\nimages/a.png,False\nimages/b.png,True"},
    ],
    ids=lambda texts: ascii(texts)[:60],
)
def test_a_file_that_a_list_or_a_table_holds_out_is_not_trained_on(texts):
    photos("images/a.png", "images/b.png")
    write_texts(texts)

    files, messages = trained()
    assert list(files) == ["images/a.png"]
    assert "held out" in messages

    validation = surveyed("media", held_out={"path": "media"}).validation
    assert [example.caption for example in validation] == ["of images/b.png"]
    assert trained(named_splits=False)[0].total() == 2
    assert trained(file_rules=1)[0].total() == 2


def test_a_list_holds_out_only_the_nearest_file_of_a_name():
    photos("cats/1.png", "dogs/1.png", "train/2.png", "test/2.png", "clips/bear/0.png")
    write_texts({"cats/val.txt": "1.png", "test.txt": "2.png", "val.lst": "bear"})
    assert list(trained()[0]) == ["dogs/1.png", "train/2.png"]


def test_captions_and_prompts_named_like_a_split_hold_nothing_out():
    photos("cat.png", "test.png")
    write_texts({"test.txt": "cat", "val.txt": "cat on a mat\ncat, sitting\na dog"})
    assert trained()[0].total() == 2


def test_a_file_in_the_lists_of_both_splits_is_held_out_with_a_warning():
    photos("a.png", "b.png")
    write_texts({"train.txt": "a.png\nb.png", "val.txt": "b.png"})

    files, messages = trained()
    assert list(files) == ["a.png"]
    assert "b.png) are listed both for training and as held out" in messages


def test_a_file_that_the_list_of_training_files_lacks_is_reported():
    photos("1.png", "2.png", "3.png")
    write_texts({"split.json": '{"train": [1], "val": [2]}'})

    files, messages = trained()
    assert list(files) == ["1.png", "3.png"]
    assert "3.png) are trained on, though the folder's list" in messages


def test_a_table_that_names_the_files_and_is_not_read_is_reported():
    photos("a.png", "b.png")
    write_texts({"list_eval_partition.txt": "a.png 0\nb.png 2", "a.info.json": '{"filename": "a.png"}'})

    (warning,) = surveyed("media").warnings(Data())
    assert "list_eval_partition.txt) name images or videos of their folder, but are not read" in warning


def test_a_training_file_with_a_copy_in_a_held_out_folder_is_reported():
    photos("a.png", "b.png", "val/c.png")
    shutil.copy("media/b.png", "media/val/copy.png")

    (warning,) = surveyed("media").warnings(Data())
    assert "b.png) are trained on, but have a copy among the held-out files" in warning


def test_a_validation_picture_that_is_a_training_picture_saved_again_is_reported():
    textured("train/a.png")
    textured("val/other.png", seed=1)
    Image.open("media/train/a.png").resize((320, 32)).save("media/val/again.jpg", quality=95, subsampling=0)

    found = surveyed("media", held_out={"path": "media/val"}, default_caption="a photo")
    (warning,) = found.warnings(Data())
    assert warning.startswith("1 file(s)")
    assert "again.jpg) are held out, but look like a file that is trained on" in warning
