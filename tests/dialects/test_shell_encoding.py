"""Scripts that are not UTF-8."""

import json
from pathlib import Path

import pytest

from tests.dialects.scripts import MEGATRON

GBK = ("--set", "data.encoding=gbk")


def import_gbk(xb, text, *options):
    """Save a script in GBK, and import it."""
    Path("run.sh").write_bytes(text.encode("gbk"))
    return xb("import", "run.sh", "--json", *options)


def get_data_path(result):
    """Return `data.path` from the output of an import that succeeded."""
    assert result.status == 0, result.err
    return json.loads(result.out)["jobs"][0]["job"]["data"]["path"]


# The GBK bytes of the second folder are valid UTF-8, so only the comment shows that the file is not.
@pytest.mark.parametrize("folder", ["语料", "山水"])
def test_a_path_is_right_with_the_encoding_and_an_error_without(xb, folder):
    text = f"# 学习率\nDATA=/data/{folder}\n" + MEGATRON.replace("corpus", "$DATA")
    assert get_data_path(import_gbk(xb, text, *GBK)) == f"/data/{folder}"
    refused = import_gbk(xb, text)
    assert refused.status == 2
    assert "run.sh:2" in refused.err
    assert "data.encoding" in refused.err


def test_a_comment_or_a_message_that_does_not_decode_is_harmless(xb):
    text = '# 学习率\necho "开始训练"\nNOTE=完成\n' + MEGATRON + "echo $NOTE\n"
    assert get_data_path(import_gbk(xb, text)) == "corpus"


def test_a_sourced_file_is_decoded_like_the_script(xb):
    Path("env.sh").write_bytes("\nDATA=语料".encode("gbk"))
    text = "source env.sh\n" + MEGATRON.replace("corpus", "$DATA")
    assert get_data_path(import_gbk(xb, text, *GBK)) == "语料"
    assert "env.sh:2" in import_gbk(xb, text).err
