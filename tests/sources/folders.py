"""Tiny language models' folders as people have them, and the model that a job begins with."""

import json
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.jobs import CONFIGS, SEQ_LEN, write_job
from tests.reference import parameters, scattered, stock_model
from xbackend.family import named_tensors
from xbackend.job.checks import settle_layout
from xbackend.job.file import JobFile, parse_job
from xbackend.job.model import resolve_model
from xbackend.modeling.loading import fill_start, load_family
from xbackend.pieces import Piece
from xbackend.runplan import plan_setup

TEXT = "sixteen letters!"
TOKENS = torch.tensor([[*TEXT.encode(), 0]])


def save_model(name="llama", folder="base", **changes):
    """A source, and ./job.toml on it, whose every sample is TOKENS."""
    depth = "n_layer" if "gpt2" in name else "num_hidden_layers"
    torch.manual_seed(0)
    scattered(stock_model(CONFIGS[name] | {"vocab_size": 259, depth: 2} | changes)).save_pretrained(folder)
    job_on(folder)


def job_on(source="base", config=None, **tables):
    assert len(TEXT) == SEQ_LEN
    Path("text.txt").write_text(TEXT)
    write_job(model={"source": source, "config": config}, data={"path": "text.txt"}, **tables)


def edit_json(path, remove=(), **changes):
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def edit_tensors(change, file="base/model.safetensors"):
    """`change` is given the file's tensors, and returns the new ones."""
    tensors = {name: tensor.clone() for name, tensor in change(load_file(file)).items()}
    save_file(tensors, file, {"format": "pt"})


def give_another_head():
    edit_tensors(lambda tensors: tensors | {"lm_head.weight": 0.2 * torch.randn(259, 32)})


def save_adapter(folder="adapter", targets=("q_proj", "down_proj"), **options):
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=list(targets), **options)
    scattered(peft.get_peft_model(stock("base"), config), seed=1).save_pretrained(folder)


def stock(folder="base"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def merged(folder="base"):
    """As transformers loads a folder that also has an adapter, after PEFT's merge."""
    model = stock(folder)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    return model.requires_grad_(True)


def job_file(*settings):
    return JobFile(parse_job(Path("job.toml").read_text(), "job.toml", settings), "job.toml", Path.cwd())


def starting_model(*settings):
    """The whole model that ./job.toml begins with."""
    file = job_file(*settings)
    resolved = resolve_model(file)
    file = JobFile(settle_layout(file.job, resolved.sizes, 1), "job.toml", Path.cwd())
    setup = plan_setup(file, resolved, "cpu", False, no_zeros=False)
    family = load_family(setup.model, "fp32")
    model = family.build_plain()
    fill_start([Piece.unsharded(name, tensor) for name, tensor in named_tensors(model, family).items()], setup, family)
    return model


def loss_and_gradients(model):
    model.zero_grad()
    loss = model(TOKENS, labels=TOKENS).loss
    loss.backward()
    named = {name.removeprefix("base_model.model."): weight for name, weight in parameters(model).items()}
    return loss.item(), {name: weight.grad for name, weight in named.items() if weight.requires_grad}


def assert_same_model(ours, expected):
    loss, gradients = loss_and_gradients(ours)
    expected_loss, expected_gradients = loss_and_gradients(expected)
    torch.testing.assert_close(loss, expected_loss, rtol=1e-6, atol=0)
    assert gradients.keys() == expected_gradients.keys()
    whole = torch.cat([gradient.flatten() for gradient in expected_gradients.values()]).norm()
    for name, wanted in expected_gradients.items():
        assert (gradients[name] - wanted).norm() <= 1e-5 * wanted.norm() + 1e-7 * whole, name


def checked(xb, *settings):
    """The warnings and errors of `xb check` on ./job.toml, as one text."""
    result = xb("check", "job.toml", "--json", *(word for setting in settings for word in ("--set", setting)))
    findings = json.loads(result.out)["findings"]
    return "\n".join(f"{found['severity']}: {found['message']}" for found in findings if found["severity"] != "note")
