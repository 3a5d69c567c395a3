"""Configs and side files that are not UTF-8."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.commands import load_job
from tests.dialects.scripts import COGVIDEO, OPENSORA, PIPE, flatten, megatron_with, write_side_files

GBK = ("--set", "data.encoding=gbk")
DATASET = "resolutions = [512]\ncaption_prefix = '水墨画, '\n[[directory]]\npath = '图片'\n"
MM_DATA = json.dumps({"dataset_param": {"basic_parameters": {"data_path": "视频.jsonl"}}}, ensure_ascii=False)
VALIDATION = "--do_validation true --validation_dir . --validation_prompts asked.txt"
ACCELERATE = "num_processes: 2\ndistributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: 配置.json}"


@dataclass(frozen=True, kw_only=True)
class Case:
    """A file to import, a file in GBK that it needs, and the job's key that the second gives a value."""

    file: str
    text: str
    gbk_file: str
    gbk_text: str
    key: str
    value: object


CASES = {
    "toml": Case(
        file="run.toml",
        text=PIPE,
        gbk_file="dataset.toml",
        gbk_text=DATASET,
        key="data.caption_prefix",
        value="水墨画, ",
    ),
    "config": Case(
        file="run.toml",
        text="",
        gbk_file="run.toml",
        gbk_text=PIPE.replace("'out'", "'输出'"),
        key="output.dir",
        value="输出",
    ),
    "json": Case(
        file="run.sh",
        text=megatron_with("--mm-data d.json"),
        gbk_file="d.json",
        gbk_text=MM_DATA,
        key="data.path",
        value="视频.jsonl",
    ),
    "yaml": Case(
        file="run.sh",
        text=COGVIDEO,
        gbk_file="accelerate.yaml",
        gbk_text=ACCELERATE,
        key="parallel.zero",
        value=2,
    ),
    "prompts": Case(
        file="run.sh",
        text=COGVIDEO.replace('"$@"', VALIDATION),
        gbk_file="asked.txt",
        gbk_text="一只橘色的小狗",
        key="sample.prompts",
        value=["一只橘色的小狗"],
    ),
    "list": Case(
        file="run.sh",
        text=OPENSORA.replace("a.csv", "all.txt"),
        gbk_file="all.txt",
        gbk_text="视频.csv",
        key="data.path",
        value=["视频.csv"],
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_file_in_gbk_is_refused_by_name_or_read_right(xb, case):
    write_side_files()
    Path("zero.yaml").rename("配置.json")
    Path(case.file).write_text(case.text)
    Path(case.gbk_file).write_bytes(case.gbk_text.encode("gbk"))

    for command in ("import", "check"):
        result = xb(command, case.file)
        assert result.status == 2
        assert f"{case.gbk_file}:" in result.err
        assert "data.encoding" in result.err

    printed = xb("import", case.file, *GBK).out
    job = flatten(tomllib.loads(printed))
    assert job[case.key] == case.value
    assert job["data.encoding"] == "gbk"


def test_gbk_that_happens_to_be_valid_utf8_is_unsettled():
    Path("run.toml").write_text(PIPE)
    dataset = "resolutions = [512]\ncaption_prefix = '山水, '\n[[directory]]\npath = 'a'\n"
    Path("dataset.toml").write_bytes(dataset.encode("gbk"))
    (reason,) = load_job("run.toml", []).job.unsettled.values()
    assert "data.encoding" in reason

    job = load_job("run.toml", ["data.encoding=gbk"]).job
    assert job.data.caption_prefix == "山水, "
    assert job.unsettled == {}

    # Text that really is in these alphabets raises no problem.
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
    rendered = xb("render", "run.toml", "--platform", "cuda", *GBK).out
    Path("rendered.sh").write_text(rendered, encoding="utf-8")

    for overrides in ([], ["data.encoding=gbk"]):
        data = load_job("rendered.sh", overrides).job.data
        assert data.caption_prefix == "水墨画, "
        assert data.encoding == "gbk"


def test_an_unknown_encoding_is_refused(xb):
    Path("run.toml").write_text(PIPE)
    result = xb("import", "run.toml", "--set", "data.encoding=klingon")
    assert result.status == 2
    assert "names no encoding" in result.err
