"""Configs and side files that are not UTF-8."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.commands import load_job
from tests.dialects.scripts import COGVIDEO, MEGATRON, OPENSORA, PIPE, flat, write_side_files

GBK = ("--set", "data.encoding=gbk")
DATASET = "resolutions = [512]\ncaption_prefix = '水墨画, '\n[[directory]]\npath = '图片'\n"
MM_DATA = json.dumps({"dataset_param": {"basic_parameters": {"data_path": "视频.jsonl"}}}, ensure_ascii=False)
VALIDATION = "--do_validation true --validation_dir . --validation_prompts asked.txt"
#: The file to import with its text, the file in GBK with its text, and a key that it gives with its value.
CASES = {
    "toml": ("run.toml", PIPE, "dataset.toml", DATASET, "data.caption_prefix", "水墨画, "),
    "config": ("run.toml", "", "run.toml", PIPE.replace("'out'", "'输出'"), "output.dir", "输出"),
    "json": ("run.sh", MEGATRON.replace('"$@"', "--mm-data d.json"), "d.json", MM_DATA, "data.path", "视频.jsonl"),
    "yaml": (
        *("run.sh", COGVIDEO, "accelerate.yaml"),
        *(
            "num_processes: 2\ndistributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: 配置.json}",
            "parallel.zero",
            2,
        ),
    ),
    "prompts": (
        "run.sh",
        COGVIDEO.replace('"$@"', VALIDATION),
        "asked.txt",
        "一只橘色的小狗",
        "sample.prompts",
        ["一只橘色的小狗"],
    ),
    "list": ("run.sh", OPENSORA.replace("a.csv", "all.txt"), "all.txt", "视频.csv", "data.path", ["视频.csv"]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_in_gbk_is_refused_by_name_or_read_right(xb, case):
    name, text, other, content, key, value = CASES[case]
    write_side_files()
    Path("zero.yaml").rename("配置.json")
    Path(name).write_text(text)
    Path(other).write_bytes(content.encode("gbk"))
    for command in ("import", "check"):
        result = xb(command, name)
        assert result.status == 2
        assert f"{other}:" in result.err
        assert "data.encoding" in result.err
    job = flat(tomllib.loads(xb("import", name, *GBK).out))
    assert (job[key], job["data.encoding"]) == (value, "gbk")


def test_gbk_that_happens_to_be_valid_utf8_is_unsettled():
    Path("run.toml").write_text(PIPE)
    dataset = "resolutions = [512]\ncaption_prefix = '山水, '\n[[directory]]\npath = 'a'\n"
    Path("dataset.toml").write_bytes(dataset.encode("gbk"))
    (reason,) = load_job("run.toml", []).job.unsettled.values()
    assert "data.encoding" in reason
    job = load_job("run.toml", ["data.encoding=gbk"]).job
    assert (job.data.caption_prefix, job.unsettled) == ("山水, ", {})
    Path("dataset.toml").write_text(dataset.replace("山水", "été, Łódź, пейзаж, τοπίο"), encoding="utf-8")
    assert load_job("run.toml", []).job.unsettled == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_decides(encoding):
    Path("run.toml").write_text(PIPE, encoding=encoding)
    Path("dataset.toml").write_text(DATASET, encoding=encoding)
    for overrides in ([], ["data.encoding=gbk"]):
        assert load_job("run.toml", overrides).job.data.path[0].path == "图片"


def test_a_rendered_script_is_utf8_whatever_the_encoding_of_its_data(xb):
    Path("run.toml").write_text(PIPE)
    Path("dataset.toml").write_bytes(DATASET.encode("gbk"))
    Path("rendered.sh").write_text(xb("render", "run.toml", "--platform", "cuda", *GBK).out, encoding="utf-8")
    for overrides in ([], ["data.encoding=gbk"]):
        data = load_job("rendered.sh", overrides).job.data
        assert (data.caption_prefix, data.encoding) == ("水墨画, ", "gbk")


def test_an_unknown_encoding_is_refused(xb):
    Path("run.toml").write_text(PIPE)
    result = xb("import", "run.toml", "--set", "data.encoding=klingon")
    assert (result.status, "names no encoding" in result.err) == (2, True)
