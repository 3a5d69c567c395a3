"""What some optimizers ask of a trainer: a rule of their own for embeddings, or their average for a model."""

import shutil
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.scion import LMONorm
from safetensors.torch import load_file

from tests.checkpoint.runs import assert_identical, stored, train
from tests.checkpoint.test_export import export, job_on, load
from tests.checkpoint.test_released import assert_continued
from tests.harness import run_trace
from tests.jobs import OPTIMIZER, exhaustive, layout, read_metrics
from tests.reference import samples_for
from xbackend.job.optimizer import AVERAGING

OWN_DEFAULTS = {"betas": None, "eps": None}
HELD_OUT = "abcdefghijklmnoz"
LR = OPTIMIZER["lr"]
DECAY = OPTIMIZER["weight_decay"]


def is_hidden(name):
    return name.endswith(".weight") and name.startswith(("model.layers.", "transformer.h.", "blocks."))


@pytest.mark.parametrize(
    ("model", "optimizer", "options", "embeddings", "vectors"),
    [
        ("llama", {"name": "muon"}, {"engine": "mesh"}, {"use_muon": False}, {}),
        exhaustive("gpt2", {"name": "adamuon"}, {"engine": "deepspeed", "pp": 2}, {"use_muon": False}, {}),
        exhaustive("wan", {"name": "muon"}, {"engine": "mesh", "dp": 2}, {"use_muon": False}, {}),
        exhaustive(
            "gpt2",
            {"name": "muon", "options": {"adamw_lr": 3e-4, "adamw_wd": 0.5}},
            {"engine": "deepspeed"},
            {"use_muon": False, "lr": 3e-4, "weight_decay": 0.5},
            {"lr": 3e-4},
        ),
        exhaustive("llama", {"name": "scion"}, {"engine": "mesh"}, {"norm_type": LMONorm.SIGN, "scale": 60.0}, {}),
    ],
    ids=str,
)
def test_embeddings_and_the_head_follow_the_optimizers_own_convention(
    pretrained, model, optimizer, options, embeddings, vectors
):
    job = layout(micro=2, zero=0, optimizer=optimizer | OWN_DEFAULTS | {"clip_grad_norm": 0}, **options)
    trace = run_trace(job, model, samples_for(model), pretrained(model))
    weights = {name: torch.tensor(trace.weights[0][name], requires_grad=True) for name in trace.grads[0]}
    matrices = {name: weight for name, weight in weights.items() if weight.ndim > 1}
    common = {"lr": LR, "weight_decay": DECAY, "use_muon": True}
    not_decayed = {"weight_decay": 0.0, "use_muon": False}
    groups = [
        common | {"params": [weight for name, weight in matrices.items() if is_hidden(name)]},
        common | {"params": [weight for name, weight in matrices.items() if not is_hidden(name)]} | embeddings,
        common | {"params": [weight for weight in weights.values() if weight.ndim < 2]} | not_decayed | vectors,
    ]
    stock = pytorch_optimizer.load_optimizer(optimizer["name"])(groups)
    for grads in trace.grads:
        for name, weight in weights.items():
            weight.grad = torch.tensor(grads[name])
        stock.step()
    for name, weight in weights.items():
        first = torch.tensor(trace.weights[0][name])
        last = torch.tensor(trace.weights[-1][name])
        assert (last - weight).norm() <= 1e-3 * (last - first).norm(), name


@pytest.mark.exhaustive
def test_muon_resumes_exactly_and_only_with_the_groups_that_it_began_with(xb):
    job_on("llama", optimizer={"name": "muon"} | OWN_DEFAULTS, train={"steps": 4}, checkpoint={"every_steps": 2})
    train(xb, output="straight")
    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000004"))
    assert "separate_embeddings = true" in train(xb, "optimizer.separate_embeddings=false", status=2).err
    train(xb)
    assert_identical(stored(), stored("straight"))


@pytest.mark.exhaustive
def test_a_muon_run_of_the_first_release_goes_on_as_it_began(xb):
    shutil.copytree(Path(__file__).parent / "fixtures/v1-muon", ".", dirs_exist_ok=True)
    assert "resuming from" in train(xb, devices=1).err
    assert_continued()


def test_every_optimizer_that_has_an_evaluation_mode_is_known_to_average():
    names = pytorch_optimizer.get_supported_optimizers()
    assert sorted(AVERAGING) == [name for name in names if hasattr(pytorch_optimizer.load_optimizer(name), "eval")]


def held_out_loss(model):
    tokens = torch.tensor([[*HELD_OUT.encode(), 0]])
    return model(tokens, labels=tokens).loss.item()


def stock_run(name, updates, lr):
    """The stock model, trained by the stock optimizer on the job's one sample, and switched to its average."""
    model = load("base")
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": DECAY},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = pytorch_optimizer.load_optimizer(name)(groups, lr=lr)
    tokens = torch.tensor([[*Path("text.txt").read_bytes(), 0]])
    for _ in range(updates):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    training_loss = held_out_loss(model)
    optimizer.eval()
    assert held_out_loss(model) != pytest.approx(training_loss, rel=1e-3)
    return model


@pytest.mark.parametrize(
    ("name", "lr", "parallel"),
    [
        ("schedulefreesgd", 0.3, {"engine": "mesh"}),
        exhaustive("schedulefreeadamw", 0.01, {"engine": "deepspeed", "pp": 2}),
    ],
    ids=str,
)
def test_evaluation_and_exports_use_a_schedule_free_optimizers_average(xb, name, lr, parallel):
    optimizer = {"name": name, "lr": lr, "clip_grad_norm": 0} | OWN_DEFAULTS
    torch.manual_seed(0)
    tables = {"eval": {"path": "held-out.txt", "every_steps": 1}, "export": {"every_steps": 3}}
    job_on("llama", optimizer=optimizer, train={"steps": 4}, parallel=parallel, **tables)
    Path("held-out.txt").write_text(HELD_OUT)
    train(xb)
    export(xb, "run", "out")
    for updates, folder in ((3, "run/exports/step-00000003"), (4, "out")):
        expected = stock_run(name, updates, lr)
        assert read_metrics()[updates - 1]["eval_loss"] == pytest.approx(held_out_loss(expected), rel=1e-4)
        assert held_out_loss(load(folder)) == pytest.approx(held_out_loss(expected), rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "precision", "engine"),
    [
        ("schedulefreeadamw", "bf16", "deepspeed"),
        ("schedulefreeradam", "bf16", "mesh"),
        ("splus", "fp32", "mesh"),
    ],
)
def test_neither_an_evaluation_nor_a_resume_changes_a_schedule_free_run(xb, name, precision, engine):
    optimizer = {"name": name} | OWN_DEFAULTS
    tables = {"train": {"steps": 8, "precision": precision}, "checkpoint": {"every_steps": 4}}
    job_on("llama", optimizer=optimizer, parallel={"engine": engine}, **tables)
    Path("held-out.txt").write_text(HELD_OUT)
    train(xb, output="straight", devices=2)
    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000008"))
    train(xb, "eval.path=held-out.txt", "eval.every_steps=1", devices=2)
    assert_identical(stored(), stored("straight"))
    export(xb, "run", "out", "--dtype", "fp32")
    assert not torch.equal(load_file("out/model.safetensors")["lm_head.weight"], stored()["lm_head.weight"])
    assert held_out_loss(load("out")) == pytest.approx(read_metrics()[-1]["eval_loss"], rel=1e-2)
