"""Plug-ins: the example package in acme/, installed by pip, and packages that are broken in every possible way."""

import ast
import json
import math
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
def acme_site(tmp_path_factory):
    """Install a copy of the example package with pip, and return the folder that it is installed in."""
    folder = tmp_path_factory.mktemp("acme")
    source = shutil.copytree(ACME, folder / "src")
    site = folder / "site"

    options = ["--quiet", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return site


def forget_plugins():
    """Make the registry look for plug-ins again, and make Python import the tests' plug-ins again."""
    for cached in (registry.installed_plugins, registry._load_entry_points, registry.note_once):
        cached.cache_clear()

    for name in list(sys.modules):
        if name.startswith(("xb_acme", "xb_other")):
            del sys.modules[name]


@pytest.fixture
def add_site(monkeypatch):
    """Return a function that puts a folder of installed packages on the import path, which workers inherit."""

    def add(folder):
        monkeypatch.syspath_prepend(folder)
        forget_plugins()

    yield add
    forget_plugins()


@pytest.fixture
def acme(acme_site, add_site, monkeypatch):
    """Activate the example package, with two of its devices, and with its job as xb.toml."""
    add_site(acme_site)
    monkeypatch.setenv("ACME_DEVICES", "2")
    shutil.copy(ACME / "job.toml", "xb.toml")


@pytest.fixture
def install_other(add_site, tmp_path):
    """Return a function that installs the package xb-other, and writes a tiny job as xb.toml.

    The package has one module, whose source is `code`, and one entry point, `name` in `group`, for that module's SPEC.
    """

    def install(group, name, code):
        site = tmp_path / "site"
        dist_info = site / "xb_other-1.dist-info"
        dist_info.mkdir(parents=True)
        (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: xb-other\nVersion: 1\n")
        (dist_info / "entry_points.txt").write_text(f"[xbackend.{group}]\n{name} = xb_other:SPEC\n")
        (site / "xb_other.py").write_text(code)

        add_site(site)
        write_job("xb.toml")

    return install


def copy_of_spec(module, **members):
    """Return the source of a module whose SPEC is a built-in one, with `members` set to the given expressions."""
    lines = [f"from xbackend.{module}.spec import SPEC", "import pathlib", "SPEC = type(SPEC)()"]
    for name, expression in members.items():
        lines.append(f"SPEC.{name} = {expression}")
    return "\n".join(lines)


def test_a_plugin_is_checked_rendered_and_planned(xb, acme):
    checked = xb("check", "--platform", "acme", "--set", "backend.algorithm=tree")
    assert checked.status == 0
    assert "an Acme has one algorithm" in checked.out
    assert "num_key_value_heads" in xb("check", "--devices", 4, "--set", "parallel.tp=4").out

    script = xb("render").out
    assert "ACME_TIMEOUT=1800\n" in script
    assert "export ACME_HOME=" in script
    assert "--platform acme" in script

    plan = json.loads(xb("plan", "--json", "--set", "parallel.engine=mesh").out)
    assert plan["hardware"] == "acme-1"
    assert plan["candidates"][0]["fits"]


def test_a_plugin_trains_resumes_in_another_layout_and_exports(xb, acme):
    assert xb("train", "--platform", "cpu", "--output", "unbroken").status == 0
    assert xb("train", "--set", "parallel.tp=2", "--set", "train.steps=2").status == 0
    assert xb("train", "--set", "parallel.engine=deepspeed", "--set", "parallel.zero=3").status == 0
    assert column("loss") == pytest.approx(column("loss", "unbroken"), rel=1e-4)
    assert len(column("loss")) == 4

    assert xb("export", "run", "run-model").status == 0
    assert xb("export", "unbroken", "unbroken-model").status == 0
    model, loading_problems = AutoModelForCausalLM.from_pretrained("run-model", output_loading_info=True)
    assert type(model).__name__ == "Starcoder2ForCausalLM"
    assert not any(loading_problems.values())

    tokens = torch.arange(16)[None]
    expected = AutoModelForCausalLM.from_pretrained("unbroken-model")(tokens).logits
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-3, rtol=0)


def test_a_plugin_agrees_with_its_stock_model(xb, acme):
    result = xb("verify", "--set", "parallel.tp=2")
    assert result.status == 0, result.out


#: The answers differ in length, so a mean over rows differs from the mean over tokens.
QUESTIONS = [
    {"question": "0+9=", "answer": "9"},
    {"question": "0+10=", "answer": "10"},
    {"question": "1+9=", "answer": "46"},
    {"question": "1+10=", "answer": "47"},
]
#: transformers leaves a token with this label out of the loss.
IGNORED_LABEL = -100


@pytest.fixture
def answers(acme, xb):
    """Write a job for the plug-in's task, with its model and its rows. Every update has all four rows."""
    config = AutoConfig.for_model(**CONFIGS["llama"] | {"vocab_size": 259, "num_hidden_layers": 2})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")

    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS))
    write_job(
        "xb.toml",
        model={"source": "base", "config": None},
        data={"path": "rows.jsonl", "tokenizer": "bytes"},
        train={"objective": "answers"},
        optimizer={"clip_grad_norm": 0.0, "weight_decay": 0.0},
    )


def train_answers_in_a_plain_loop(updates):
    """Train with stock transformers and torch's AdamW, row by row. Returns the model and its metrics per update."""
    model = AutoModelForCausalLM.from_pretrained("base")
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=OPTIMIZER["lr"], betas=OPTIMIZER["betas"], eps=OPTIMIZER["eps"], weight_decay=0.0
    )
    answer_tokens = sum(len(row["answer"]) for row in QUESTIONS)

    losses = []
    gradient_norms = []
    for _ in range(updates):
        loss = 0
        for row in QUESTIONS:
            text = row["question"] + row["answer"]
            tokens = torch.tensor([list(text.encode())])
            labels = tokens.clone()
            labels[:, : len(row["question"])] = IGNORED_LABEL
            loss = loss + model(tokens, labels=labels, num_items_in_batch=answer_tokens).loss
        loss.backward()

        gradient_norm = torch.nn.utils.get_total_norm(weight.grad for weight in model.parameters())
        losses.append(loss.item())
        gradient_norms.append(gradient_norm.item())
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
    # The mean of the tokens' perplexities is above the perplexity of their mean loss.
    assert column("perplexity")[0] > math.exp(expected["loss"][0])
    tokens = torch.tensor([list(b"1+9=46")])
    logits = AutoModelForCausalLM.from_pretrained("trained")(tokens).logits
    torch.testing.assert_close(logits, expected_model(tokens).logits, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", ["tp", "cp"])
def test_a_plugins_task_is_verified_planned_and_rehearsed_with_a_lora(xb, answers, axis):
    for command in (["verify"], ["plan"], ["train", "--rehearse"]):
        result = xb(*command, "--set", "lora.rank=2", "--set", f"parallel.{axis}=2")
        assert result.status == 0, result.out + result.err
        assert "no such setting" not in result.err


def test_what_a_plugins_task_passes_over_is_reported(xb, answers):
    printed = xb("check", "--show", 1, "--set", "data.split=[1,1]", "--set", "data.shuffle=false").out
    assert "data.split has no effect: the task answers has no such setting" in printed
    assert "data.shuffle" not in printed
    assert "--show has no effect" in printed


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "other is broken: xb_other_reader:Reader lacks prepare."),
        ("prepare = lambda *_: []", "prepares a list, which is not a subclass of PreparedData"),
    ],
)
def test_a_tasks_incomplete_reader_is_refused_before_training(xb, install_other, body, message):
    spec = copy_of_spec("tasks.pretraining", name="'other'", data_reader="'xb_other_reader:Reader'")
    install_other("tasks", "other", spec)
    source = f"from xbackend.data.reader import DataReader\nclass Reader(DataReader):\n    {body}"
    Path("site/xb_other_reader.py").write_text(source)
    result = xb("train", "--set", "train.objective=other")
    assert result.status == 2
    assert message in result.err


def test_a_task_that_is_unknown_or_for_other_models_is_refused(xb):
    write_job("xb.toml")
    assert "Did you mean pretraining?" in xb("render", "--set", "train.objective=pretrain").err
    assert "trains diffusion models" in xb("render", "--set", "train.objective=denoising").err


def documented_names():
    """Return the names that the table in docs/extending.md offers to plug-ins, each as `module:name`."""
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    rows = re.findall(r"^\| `(xbackend[\w.]*)` \| (.*?) \|", page, re.MULTILINE)

    names = set()
    for module, cell in rows:
        names.update(f"{module}:{name}" for name in re.findall(r"`(\w+)`", cell))
    return names


def names_imported_from_xbackend(file):
    """Return the names in a file's `from xbackend... import` statements, each as `module:name`."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("xbackend"):
            names.update(f"{node.module}:{alias.name}" for alias in node.names)
    return names


def test_the_example_imports_only_what_the_docs_allow():
    allowed = documented_names()
    imported = set()
    for file in ACME.glob("xb_acme/*.py"):
        imported |= names_imported_from_xbackend(file)

    assert imported
    assert imported <= allowed
    for name in allowed:
        assert registry.load_object(name) is not None


#: This stands for the source of a sound spec whose name differs from its entry point's.
MISNAMED_SPEC = "misnamed"
#: The source of a broken module, and what the error says about it.
FAULTS = {
    "import vendor_sdk": "does not load (ModuleNotFoundError: No module named 'vendor_sdk')",
    "def": "does not load (SyntaxError",
    "raise SystemExit('no licence')": "does not load (SystemExit: no licence)",
    "": "does not load (AttributeError",
    "SPEC = 3": "is not an instance of",
    MISNAMED_SPEC: "but its entry point is called 'other'",
}


@pytest.mark.parametrize("code", FAULTS)
@pytest.mark.parametrize(
    ("group", "built_in", "option"),
    [("backends", "backends.cuda", "--platform=other"), ("models", "models.gpt2", "--set=model.family=other")],
)
def test_a_broken_entry_point_stops_only_the_jobs_that_use_it(xb, install_other, group, built_in, option, code):
    source = copy_of_spec(built_in) if code == MISNAMED_SPEC else code
    install_other(group, "other", source)
    assert xb("render").status == 0

    refused = xb("render", option)
    assert refused.status == 2
    assert "other is broken: xb_other:SPEC" in refused.err
    assert FAULTS[code] in refused.err
    assert "uninstall xb-other" in refused.err


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"is_present": "lambda: 1 / 0"},
            "skipped the platform other during detection: its is_present() failed (ZeroDivision",
        ),
        (
            {"hardware": "pathlib.Path('left-out.toml')"},
            "skipped the platform other during detection: xb_other:SPEC sets `hardware` to left-out.toml, but",
        ),
        ({"hardware": "pathlib.Path(__file__)"}, "left out the hardware of other: "),
    ],
)
def test_a_job_trains_beside_a_broken_platform_and_is_told_once(xb, install_other, members, message):
    install_other("backends", "other", copy_of_spec("backends.cuda", name="'other'", **members))
    result = xb("train", "--set", "train.steps=1")
    assert result.status == 0
    assert result.err.count(message) == 1


def test_a_runtime_that_does_not_load_is_named(xb, install_other):
    install_other("backends", "other", copy_of_spec("backends.cuda", name="'other'", runtime="'xb_other_runtime:load'"))
    Path("site/xb_other_runtime.py").write_text("raise OSError('libother.so is missing')")
    result = xb("train", "--platform", "other")
    assert result.status == 2
    assert "other cannot run here: xb_other_runtime:load does not load (OSError: libother.so is missing)" in result.err


def test_a_model_of_no_family_points_to_the_broken_one(xb, install_other):
    install_other("models", "other", "import vendor_sdk")
    result = xb("render", "--set", "model.config.model_type=vendor_lm")
    assert result.status == 2
    assert "no family trains" in result.err
    assert "other is broken" in result.err


@pytest.mark.parametrize(
    ("module", "affected_option", "unaffected_option"),
    [
        ("backends.cuda", "--platform=cuda", "--platform=ascend"),
        ("backends.cpu", "--devices=1", "--platform=cuda"),
        ("models.llama", "--devices=1", "--set=model={source='gpt2-medium'}"),
        ("models.gpt2", "--set=model={source='gpt2-medium'}", "--devices=1"),
    ],
)
def test_a_name_that_two_packages_take_stops_only_the_jobs_that_use_it(
    xb, install_other, module, affected_option, unaffected_option
):
    group, name = module.split(".")
    install_other(group, name, copy_of_spec(module))
    assert xb("render", unaffected_option).status == 0

    refused = xb("render", affected_option)
    assert refused.status == 2
    assert "several packages: xb-other (xb_other:SPEC) and xbackend (" in refused.err


def test_a_job_chooses_between_families_that_take_one_model(xb, install_other):
    install_other(
        "models", "other", copy_of_spec("models.llama", name="'other'", presets="{'llama-7b': {'hidden_size': 1}}")
    )
    for shared_name, model_options in (("llama", []), ("llama-7b", ["--set", "model={source='llama-7b'}"])):
        refused = xb("render", *model_options)
        assert refused.status == 2
        assert f"{shared_name} is supported by the families llama and other" in refused.err
        assert xb("render", *model_options, "--set", "model.family=llama").status == 0
    assert xb("render", "--set", "model.family=other").status == 0


def test_a_plugin_does_not_displace_the_built_in_platform_that_is_detected(install_other):
    install_other("backends", "another", copy_of_spec("backends.cpu", name="'another'"))
    assert registry.backend_spec(None).name == "cpu"


def test_the_doctor_lists_a_broken_plugin(install_other):
    from xbackend.doctor.run import diagnose

    install_other("models", "other", "import vendor_sdk")
    # The checks are lazy, so those after the plug-ins never run.
    checks = diagnose(registry.backend_spec("cpu"), emulate=False, devices=1)

    plugin_check = next(check for check in checks if check.subject == "plug-ins")
    assert plugin_check.status == "warning"
    assert "vendor_sdk" in plugin_check.text
