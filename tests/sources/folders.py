"""Helpers that write tiny models' folders, and compare the model that a job starts from with transformers' own."""

import json
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.jobs import CONFIGS, SEQ_LEN, write_job
from tests.reference import parameters, scattered, stock_model
from xbackend.family import named_tensors
from xbackend.job.checks import resolve_layout
from xbackend.job.file import JobFile, parse_job
from xbackend.job.model import resolve_model
from xbackend.modeling.loading import fill_initial_weights, load_family
from xbackend.pieces import Piece
from xbackend.runplan import plan_setup

VOCABULARY = 259
TEXT = "sixteen letters!"
#: The one sample that the byte tokenizer makes of TEXT, with its end token. Its shape is (1, SEQ_LEN + 1).
TOKENS = torch.tensor([[*TEXT.encode(), 0]])


def save_model(name="llama", folder="base", **changes):
    """Save the tiny model `name` with two layers and `changes` to its config, and write ./job.toml on it."""
    depth_key = "n_layer" if "gpt2" in name else "num_hidden_layers"
    config = CONFIGS[name] | {"vocab_size": VOCABULARY, depth_key: 2} | changes

    torch.manual_seed(0)
    model = scattered(stock_model(config))
    model.save_pretrained(folder)
    job_on(folder)


def job_on(source="base", config=None, **tables):
    """Write ./job.toml on the model `source`, with a corpus whose every sample is TOKENS."""
    assert len(TEXT) == SEQ_LEN
    Path("text.txt").write_text(TEXT)
    write_job(model={"source": source, "config": config}, data={"path": "text.txt"}, **tables)


def edit_json(path, remove=(), **changes):
    """Set `changes` in a JSON file, and delete the keys in `remove`."""
    content = json.loads(Path(path).read_text()) | changes
    for key in remove:
        content.pop(key, None)
    Path(path).write_text(json.dumps(content))


def edit_tensors(change, file="base/model.safetensors"):
    """Rewrite a safetensors file. `change` is given the file's tensors by name, and returns the new ones."""
    changed = change(load_file(file))
    # safetensors refuses to save tensors that share their memory.
    tensors = {name: tensor.clone() for name, tensor in changed.items()}
    save_file(tensors, file, {"format": "pt"})


def give_another_head():
    """Store a head in ./base that differs from the embedding."""
    edit_tensors(lambda tensors: tensors | {"lm_head.weight": 0.2 * torch.randn(VOCABULARY, 32)})


def save_adapter(folder="adapter", targets=("q_proj", "down_proj"), **options):
    """Save with PEFT an adapter of rank 2 and alpha 5 on ./base, none of whose weights is zero."""
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=list(targets), **options)
    adapted = peft.get_peft_model(load_with_transformers("base"), config)
    scattered(adapted, seed=1).save_pretrained(folder)


def load_with_transformers(folder="base"):
    """Load a folder with transformers alone."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def load_and_merge_adapter(folder="base"):
    """Load with transformers a folder that also has an adapter, and merge that into the weights with PEFT."""
    model = load_with_transformers(folder)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    return model.requires_grad_(True)


def load_job(*settings):
    """Load ./job.toml with each `key=value` applied."""
    job = parse_job(Path("job.toml").read_text(), "job.toml", settings)
    return JobFile(job, "job.toml", Path.cwd())


def build_starting_model(*settings):
    """Build the unsharded model that a run of ./job.toml begins with."""
    file = load_job(*settings)
    resolved = resolve_model(file)
    file = JobFile(resolve_layout(file.job, resolved.sizes, 1), "job.toml", Path.cwd())
    setup = plan_setup(file, resolved, "cpu", emulate=False, no_zeros=False)

    family = load_family(setup.model, "fp32")
    model = family.build_plain()
    tensors = named_tensors(model, family)
    pieces = [Piece.unsharded(name, tensor) for name, tensor in tensors.items()]
    fill_initial_weights(pieces, setup, family)
    return model


def loss_and_gradients(model):
    """Return the loss on TOKENS, and the gradient of each trained weight by its name without PEFT's prefix."""
    model.zero_grad()
    loss = model(TOKENS, labels=TOKENS).loss
    loss.backward()

    gradients = {}
    for name, weight in parameters(model).items():
        if weight.requires_grad:
            gradients[name.removeprefix("base_model.model.")] = weight.grad
    return loss.item(), gradients


def total_norm(gradients):
    flat = [gradient.flatten() for gradient in gradients.values()]
    return torch.cat(flat).norm()


def assert_same_model(ours, expected):
    """Require the same loss on TOKENS, and the same gradients within the tolerances of parity."""
    loss, gradients = loss_and_gradients(ours)
    expected_loss, expected_gradients = loss_and_gradients(expected)
    torch.testing.assert_close(loss, expected_loss, rtol=1e-6, atol=0)

    assert gradients.keys() == expected_gradients.keys()
    expected_total_norm = total_norm(expected_gradients)
    for name, wanted in expected_gradients.items():
        difference = (gradients[name] - wanted).norm()
        assert difference <= 1e-5 * wanted.norm() + 1e-7 * expected_total_norm, name


def check_findings(xb, *settings):
    """Return the warnings and errors of `xb check` on ./job.toml, with each `key=value` applied, as one text."""
    options = []
    for setting in settings:
        options += ["--set", setting]
    result = xb("check", "job.toml", "--json", *options)

    lines = []
    for finding in json.loads(result.out)["findings"]:
        if finding["severity"] != "note":
            lines.append(f"{finding['severity']}: {finding['message']}")
    return "\n".join(lines)
