"""Some optimizers need the trainer's help: a separate rule for embeddings, or their average as the model."""

import shutil
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.scion import LMONorm
from safetensors.torch import load_file

from tests.checkpoint.exports import export, job_on, load
from tests.checkpoint.released import assert_continued
from tests.checkpoint.runs import assert_identical, read_saved_tensors, train
from tests.engines.stock_optimizers import OWN_DEFAULTS, assert_same_updates, starting_weights
from tests.harness import run_trace
from tests.jobs import OPTIMIZER, exhaustive, layout, read_metrics
from tests.reference import samples_for
from xbackend.job.optimizer import AVERAGING_OPTIMIZERS

HELD_OUT_TEXT = "abcdefghijklmnoz"
LR = OPTIMIZER["lr"]
WEIGHT_DECAY = OPTIMIZER["weight_decay"]


def is_hidden_layer(name):
    return name.endswith(".weight") and name.startswith(("model.layers.", "transformer.h.", "blocks."))


def build_recipe_groups(weights, embedding_settings, vector_settings):
    """Return the groups of pytorch-optimizer's recipes: the hidden layers, the other matrices, and the vectors."""
    hidden_layers = []
    other_matrices = []
    vectors = []
    for name, weight in weights.items():
        if weight.ndim < 2:
            vectors.append(weight)
        elif is_hidden_layer(name):
            hidden_layers.append(weight)
        else:
            other_matrices.append(weight)

    matrix_settings = {"lr": LR, "weight_decay": WEIGHT_DECAY, "use_muon": True}
    return [
        {"params": hidden_layers, **matrix_settings},
        {"params": other_matrices, **matrix_settings, **embedding_settings},
        {"params": vectors, "lr": LR, "weight_decay": 0.0, "use_muon": False, **vector_settings},
    ]


@pytest.mark.parametrize(
    ("model", "optimizer", "settings", "embedding_settings", "vector_settings"),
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
    pretrained, model, optimizer, settings, embedding_settings, vector_settings
):
    job = layout(micro=2, zero=0, optimizer={**optimizer, **OWN_DEFAULTS, "clip_grad_norm": 0}, **settings)

    trace = run_trace(job, model, samples_for(model), pretrained(model))

    weights = starting_weights(trace)
    stock_class = pytorch_optimizer.load_optimizer(optimizer["name"])
    stock_optimizer = stock_class(build_recipe_groups(weights, embedding_settings, vector_settings))
    assert_same_updates(trace, stock_optimizer, weights)


@pytest.mark.exhaustive
def test_muon_resumes_exactly_and_refuses_different_parameter_groups(xb):
    job_on("llama", optimizer={"name": "muon", **OWN_DEFAULTS}, train={"steps": 4}, checkpoint={"every_steps": 2})
    train(xb, output="straight")
    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000004"))

    with_other_groups = train(xb, "optimizer.separate_embeddings=false", status=2)
    assert "separate_embeddings = true" in with_other_groups.err

    train(xb)
    assert_identical(read_saved_tensors(), read_saved_tensors("straight"))


@pytest.mark.exhaustive
def test_a_muon_checkpoint_in_format_1_resumes_unchanged(xb):
    shutil.copytree(Path(__file__).parent / "fixtures/v1-muon", ".", dirs_exist_ok=True)

    result = train(xb, devices=1)

    assert "resuming from" in result.err
    assert_continued()


def test_every_optimizer_that_has_an_evaluation_mode_is_known_to_average():
    with_evaluation_mode = []
    for name in pytorch_optimizer.get_supported_optimizers():
        if hasattr(pytorch_optimizer.load_optimizer(name), "eval"):
            with_evaluation_mode.append(name)

    assert sorted(AVERAGING_OPTIMIZERS) == with_evaluation_mode


def as_byte_tokens(text):
    """Return a batch of one document: the text's bytes, and the token 0 that ends it."""
    return torch.tensor([[*text, 0]])


def held_out_loss(model):
    tokens = as_byte_tokens(HELD_OUT_TEXT.encode())
    return model(tokens, labels=tokens).loss.item()


def train_reference_model(name, updates, lr):
    """Train the stock model with the stock optimizer on the job's one sample, and switch it to its average."""
    # `job_on` has saved the starting model in base/, and the sample in text.txt.
    model = load("base")
    tokens = as_byte_tokens(Path("text.txt").read_bytes())

    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    vectors = [weight for weight in model.parameters() if weight.ndim < 2]
    groups = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = pytorch_optimizer.load_optimizer(name)(groups, lr=lr)
    for _ in range(updates):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # The test could not tell the average from the training weights if their losses were alike.
    loss_of_training_weights = held_out_loss(model)
    optimizer.eval()
    assert held_out_loss(model) != pytest.approx(loss_of_training_weights, rel=1e-3)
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
    torch.manual_seed(0)
    job_on(
        "llama",
        optimizer={"name": name, "lr": lr, "clip_grad_norm": 0, **OWN_DEFAULTS},
        train={"steps": 4},
        parallel=parallel,
        eval={"path": "held-out.txt", "every_steps": 1},
        export={"every_steps": 3},
    )
    Path("held-out.txt").write_text(HELD_OUT_TEXT)

    train(xb)
    export(xb, "run", "out")

    export_folders = {3: "run/exports/step-00000003", 4: "out"}
    for updates, folder in export_folders.items():
        expected_loss = held_out_loss(train_reference_model(name, updates, lr))
        assert read_metrics()[updates - 1]["eval_loss"] == pytest.approx(expected_loss, rel=1e-4)
        assert held_out_loss(load(folder)) == pytest.approx(expected_loss, rel=1e-4)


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
    job_on(
        "llama",
        optimizer={"name": name, **OWN_DEFAULTS},
        parallel={"engine": engine},
        train={"steps": 8, "precision": precision},
        checkpoint={"every_steps": 4},
    )
    Path("held-out.txt").write_text(HELD_OUT_TEXT)
    train(xb, output="straight", devices=2)

    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000008"))
    train(xb, "eval.path=held-out.txt", "eval.every_steps=1", devices=2)
    assert_identical(read_saved_tensors(), read_saved_tensors("straight"))

    # The checkpoint has the training weights, and the export has the average that was evaluated.
    export(xb, "run", "out", "--dtype", "fp32")
    exported_head = load_file("out/model.safetensors")["lm_head.weight"]
    assert not torch.equal(exported_head, read_saved_tensors()["lm_head.weight"])
    assert held_out_loss(load("out")) == pytest.approx(read_metrics()[-1]["eval_loss"], rel=1e-2)
