"""Optional packages and hub code stay out, and heavy libraries load only for the jobs that use them."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import column, write_job
from xbackend.data.tokenizer import PretrainedTokenizer
from xbackend.errors import InputError
from xbackend.libraries.extensions import loaded_extensions_hidden
from xbackend.spec.registry import load_runtime

PLUGIN = """
import probing_library
from xformers import NAME
FOUND = {"by the plug-in": NAME, "by a library": probing_library.FOUND}
"""


def test_a_plugin_may_import_an_extension_that_its_libraries_do_not_find(monkeypatch):
    Path("xformers.py").write_text("NAME = 'installed'")
    Path("probing_library.py").write_text("from importlib.util import find_spec\nFOUND = find_spec('xformers')")
    Path("plugin_with_kernels.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "xformers", sys.modules["xformers"])  # To be put back afterwards.

    assert load_runtime("acme", "plugin_with_kernels:FOUND") == {"by the plug-in": "installed", "by a library": None}
    with loaded_extensions_hidden(), pytest.raises(ImportError):
        importlib.import_module("xformers")


def test_a_tokenizers_own_code_is_neither_run_nor_asked_about(monkeypatch):
    folder = Path("tokenizer")
    folder.mkdir()
    (folder / "own.py").write_text("open('ran', 'w').close()")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    questions = []

    def decline(question):
        questions.append(question)
        return "no"

    monkeypatch.setattr("builtins.input", decline)

    with pytest.raises(InputError, match="tokenizer"):
        PretrainedTokenizer(str(folder))
    assert not questions
    assert not Path("ran").exists()


def test_a_language_model_trains_without_av_bitsandbytes_deepspeed_and_diffusers():
    site = Path("site")
    site.mkdir()
    absent = ("av", "bitsandbytes", "deepspeed", "diffusers")
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    os.environ["PYTHONPATH"] = str(site.absolute())
    job = write_job(lora={"rank": 2})
    command = [sys.executable, "-m", "xbackend", "train", job, "--platform", "cpu"]

    result = subprocess.run(command, capture_output=True, text=True, timeout=200)

    assert result.returncode == 0, result.stderr
    assert len(column("loss")) == 3
