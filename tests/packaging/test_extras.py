"""The error for a missing optional library names its extra, in a pip command that works for this install."""

import json
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from tests.jobs import write_job
from xbackend.errors import InputError
from xbackend.libraries.extras import require_extra

#: What pip records in direct_url.json for an install from git.
_GIT_ORIGIN = {"url": "ssh://git@git.example/xb.git", "vcs_info": {"vcs": "git", "commit_id": "1a2b"}}


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        (None, "'.[wandb]' in its checkout"),
        ({"url": "file:///src/x%20b", "dir_info": {}}, "'/src/x b[wandb]'"),
        ({"url": "file:///src/xb", "dir_info": {"editable": True}}, "--editable '/src/xb[wandb]'"),
        ({"url": "file:///dist/xb.whl", "archive_info": {}}, "'/dist/xb.whl[wandb]'"),
        (
            {"url": "https://files.example/xb.whl", "archive_info": {}},
            "'xbackend[wandb] @ https://files.example/xb.whl'",
        ),
        (_GIT_ORIGIN, "'xbackend[wandb] @ git+ssh://git@git.example/xb.git@1a2b'"),
        (_GIT_ORIGIN | {"url": "file:///src/xb"}, "'xbackend[wandb] @ git+file://localhost/src/xb@1a2b'"),
    ],
)
def test_the_command_names_where_this_copy_came_from(monkeypatch, tmp_path, origin, arguments):
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda name: metadata.PathDistribution(tmp_path))

    with pytest.raises(InputError) as refusal:
        require_extra("absent_library", "wandb", "output.wandb")

    assert str(refusal.value).startswith("output.wandb needs absent_library")
    assert str(refusal.value).endswith(f"extra wandb: pip install {arguments}.")


def test_ascend_without_torch_npu_names_an_extra_that_has_it(xb):
    result = xb("train", write_job(), "--platform", "ascend")
    assert result.status == 2
    assert "torch_npu is not installed. Install xbackend's extra ascend: pip" in result.err

    pyproject = Path(__file__).parents[2] / "pyproject.toml"
    extras = tomllib.loads(pyproject.read_text())["project"]["optional-dependencies"]
    assert extras["ascend"][0].startswith("torch-npu")
