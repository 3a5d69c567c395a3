"""A third party's package, installed by pip, and packages that are broken in each way that one can be."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.jobs import CONFIGS, OPTIMIZER, column, write_job
from xbackend.spec import registry

ACME = Path(__file__).with_name("acme")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("acme")
    options = ["--quiet", "--no-index", "--no-build-isolation", "--no-compile", "--target", folder / "site"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, shutil.copytree(ACME, folder / "src")], check=True
    )
    return folder / "site"


@pytest.fixture
def plug(monkeypatch):
    """Put a folder of packages on the import path, which workers inherit."""

    def forget():
        for cached in (registry.installed_plugins, registry._claims, registry.note_once):
            cached.cache_clear()
        for name in [name for name in sys.modules if name.startswith(("xb_acme", "xb_other"))]:
            del sys.modules[name]

    def add(folder):
        monkeypatch.syspath_prepend(folder)
        forget()

    yield add
    forget()


@pytest.fixture
def acme(installed, plug, monkeypatch):
    plug(installed)
    monkeypatch.setenv("ACME_DEVICES", "2")
    shutil.copy(ACME / "job.toml", "xb.toml")


@pytest.fixture
def other(plug, tmp_path):
    """Install the package xb-other, of one module and one entry point."""

    def install(group, name, code):
        record = tmp_path / "site/xb_other-1.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: xb-other\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[xbackend.{group}]\n{name} = xb_other:SPEC\n")
        (record.parent / "xb_other.py").write_text(code)
        plug(record.parent)
        write_job("xb.toml")

    return install


def like(module, **members):
    """Code for a built-in spec with some members changed."""
    lines = [f"from xbackend.{module}.spec import SPEC", "import pathlib", "SPEC = type(SPEC)()"]
    return "\n".join([*lines, *(f"SPEC.{name} = {value}" for name, value in members.items())])


def test_a_plugin_is_checked_rendered_and_planned(xb, acme):
    checked = xb("check", "--platform", "acme", "--set", "backend.algorithm=tree")
    assert checked.status == 0 and "an Acme has one algorithm" in checked.out
    assert "num_key_value_heads" in xb("check", "--devices", 4, "--set", "parallel.tp=4").out
    script = xb("render").out
    assert all(line in script for line in ("ACME_TIMEOUT=1800\n", "export ACME_HOME=", "--platform acme"))
    plan = json.loads(xb("plan", "--json", "--set", "parallel.engine=mesh").out)
    assert plan["hardware"] == "acme-1" and plan["candidates"][0]["fits"]


def test_a_plugin_trains_resumes_in_another_layout_and_exports(xb, acme):
    assert xb("train", "--platform", "cpu", "--output", "whole").status == 0
    assert xb("train", "--set", "parallel.tp=2", "--set", "train.steps=2").status == 0
    assert xb("train", "--set", "parallel.engine=deepspeed", "--set", "parallel.zero=3").status == 0
    assert column("loss") == pytest.approx(column("loss", "whole"), rel=1e-4) and len(column("loss")) == 4

    assert [xb("export", run, f"{run}-model").status for run in ("run", "whole")] == [0, 0]
    model, report = AutoModelForCausalLM.from_pretrained("run-model", output_loading_info=True)
    assert type(model).__name__ == "Starcoder2ForCausalLM" and not any(report.values())
    tokens = torch.arange(16)[None]
    expected = AutoModelForCausalLM.from_pretrained("whole-model")(tokens).logits
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-3, rtol=0)


def test_a_plugin_agrees_with_its_stock_model(xb, acme):
    result = xb("verify", "--set", "parallel.tp=2")
    assert result.status == 0, result.out


QUESTIONS = [{"question": f"{a}+{b}=", "answer": str(a * 37 + b)} for a in range(2) for b in range(9, 11)]


@pytest.fixture
def answers(acme, xb):
    """A job for the plug-in's task, on a model in a folder. Every update has all four rows."""
    config = AutoConfig.for_model(**CONFIGS["llama"] | {"vocab_size": 259, "num_hidden_layers": 2})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS))
    write_job(
        "xb.toml",
        model={"source": "base", "config": None},
        data={"path": "rows.jsonl"},
        train={"objective": "answers"},
        optimizer={"clip_grad_norm": 0.0, "weight_decay": 0.0},
    )


def train_answers_in_a_plain_loop(updates):
    """Stock transformers and torch's AdamW, on one row at a time. Returns the model and its figures per update."""
    model = AutoModelForCausalLM.from_pretrained("base")
    optimizer = torch.optim.AdamW(model.parameters(), OPTIMIZER["lr"], OPTIMIZER["betas"], OPTIMIZER["eps"], 0.0)
    answer_tokens = sum(len(row["answer"]) for row in QUESTIONS)
    losses = []
    gradient_norms = []
    for _ in range(updates):
        loss = 0
        for row in QUESTIONS:
            tokens = torch.tensor([list((row["question"] + row["answer"]).encode())])
            labels = tokens.clone()
            labels[:, : len(row["question"])] = -100
            loss = loss + model(tokens, labels=labels, num_items_in_batch=answer_tokens).loss
        loss.backward()
        losses.append(loss.item())
        gradient_norms.append(torch.nn.utils.get_total_norm(weight.grad for weight in model.parameters()).item())
        optimizer.step()
        optimizer.zero_grad()
    return model, {"loss": losses, "grad_norm": gradient_norms}


def test_a_plugins_task_trains_resumes_and_exports_as_a_plain_loop_does(xb, answers):
    assert xb("prepare").out == "4 training samples\n"
    assert xb("check").status == 0
    first = xb("train", "--platform", "cpu", "--set", "train.steps=2")
    assert first.status == 0, first.err
    resumed = xb("train", "--set", "parallel.tp=2")
    assert resumed.status == 0, resumed.err
    assert "resuming from" in resumed.err
    assert xb("export", "run", "trained").status == 0

    expected_model, expected = train_answers_in_a_plain_loop(updates=3)
    assert column("loss") == pytest.approx(expected["loss"], rel=1e-4)
    assert column("grad_norm") == pytest.approx(expected["grad_norm"], rel=1e-4)
    tokens = torch.tensor([list(b"1+9=46")])
    logits = AutoModelForCausalLM.from_pretrained("trained")(tokens).logits
    torch.testing.assert_close(logits, expected_model(tokens).logits, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_a_plugins_task_is_verified_planned_and_rehearsed_with_a_lora(xb, answers):
    for command in (["verify"], ["plan"], ["train", "--rehearse"]):
        result = xb(*command, "--set", "lora.rank=2", "--set", "parallel.tp=2")
        assert result.status == 0, result.out + result.err


def test_a_task_that_is_unknown_or_for_other_models_is_refused(xb):
    write_job("xb.toml")
    assert "Did you mean pretraining?" in xb("render", "--set", "train.objective=pretrain").err
    assert "trains diffusion models" in xb("render", "--set", "train.objective=denoising").err


def test_the_example_imports_only_what_the_docs_allow():
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    rows = re.findall(r"^\| `(xbackend[\w.]*)` \| (.*?) \|", page, re.M)
    allowed = {f"{module}:{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    nodes = [node for file in ACME.glob("xb_acme/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    imported = {f"{n.module}:{one.name}" for n in nodes if isinstance(n, ast.ImportFrom) for one in n.names}
    assert set() < {name for name in imported if name.startswith("xbackend")} <= allowed
    assert all(registry.load_object(name) is not None for name in allowed)


FAULTS = {
    "import vendor_sdk": "does not load (ModuleNotFoundError: No module named 'vendor_sdk')",
    "def": "does not load (SyntaxError",
    "raise SystemExit('no licence')": "does not load (SystemExit: no licence)",
    "": "does not load (AttributeError",
    "SPEC = 3": "is no instance of",
    "like": "which is not its entry point's name",
}


@pytest.mark.parametrize("code", FAULTS)
@pytest.mark.parametrize(
    ("group", "built_in", "option"),
    [("backends", "backends.cuda", "--platform=other"), ("models", "models.gpt2", "--set=model.family=other")],
)
def test_a_broken_entry_point_stops_only_the_jobs_that_use_it(xb, other, group, built_in, option, code):
    other(group, "other", like(built_in) if code == "like" else code)
    assert xb("render").status == 0
    refused = xb("render", option)
    assert refused.status == 2
    assert all(text in refused.err for text in ("other is broken: xb_other:SPEC", FAULTS[code], "uninstall xb-other"))


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"is_present": "lambda: 1 / 0"}, "did not look for the platform other: its is_present failed (ZeroDivision"),
        (
            {"hardware": "pathlib.Path('left-out.toml')"},
            "did not look for the platform other: xb_other:SPEC has no file",
        ),
        ({"hardware": "pathlib.Path(__file__)"}, "left out the hardware of other: "),
    ],
)
def test_a_job_trains_beside_a_broken_platform_and_is_told_once(xb, other, members, said):
    other("backends", "other", like("backends.cuda", name="'other'", **members))
    result = xb("train", "--set", "train.steps=1")
    assert result.status == 0 and result.err.count(said) == 1


def test_a_runtime_that_does_not_load_is_named(xb, other):
    other("backends", "other", like("backends.cuda", name="'other'", runtime="'xb_other_runtime:load'"))
    Path("site/xb_other_runtime.py").write_text("raise OSError('libother.so is missing')")
    result = xb("train", "--platform", "other")
    assert result.status == 2
    assert "other cannot run here: xb_other_runtime:load does not load (OSError: libother.so is missing)" in result.err


def test_a_model_of_no_family_points_to_the_broken_one(xb, other):
    other("models", "other", "import vendor_sdk")
    result = xb("render", "--set", "model.config.model_type=olmo")
    assert result.status == 2 and "no family trains" in result.err and "other is broken" in result.err


@pytest.mark.parametrize(
    ("module", "uses", "avoids"),
    [
        ("backends.cuda", "--platform=cuda", "--platform=ascend"),
        ("backends.cpu", "--devices=1", "--platform=cuda"),
        ("models.llama", "--devices=1", "--set=model={source='gpt2-medium'}"),
        ("models.gpt2", "--set=model={source='gpt2-medium'}", "--devices=1"),
    ],
)
def test_a_name_that_two_packages_take_stops_only_the_jobs_that_use_it(xb, other, module, uses, avoids):
    other(*module.split("."), like(module))
    assert xb("render", avoids).status == 0
    refused = xb("render", uses)
    assert refused.status == 2 and "several packages: xb-other (xb_other:SPEC) and xbackend (" in refused.err


def test_a_job_chooses_between_families_that_take_one_model(xb, other):
    other("models", "other", like("models.llama", name="'other'", presets="{'llama-7b': {'hidden_size': 1}}"))
    for model in ([], ["--set", "model={source='llama-7b'}"]):
        refused = xb("render", *model)
        assert refused.status == 2 and "the families llama and other each take llama" in refused.err
        assert xb("render", *model, "--set", "model.family=llama").status == 0
    assert xb("render", "--set", "model.family=other").status == 0


def test_a_plugin_does_not_displace_the_built_in_platform_that_is_detected(other):
    other("backends", "another", like("backends.cpu", name="'another'"))
    assert registry.backend_spec(None).name == "cpu"


def test_the_doctor_lists_a_broken_plugin(other):
    from xbackend.doctor.run import diagnose

    other("models", "other", "import vendor_sdk")
    found = next(one for one in diagnose(registry.backend_spec("cpu"), False, 1) if one.subject == "plug-ins")
    assert found.status == "warning" and "vendor_sdk" in found.text
