"""The plain loop that every layout is compared with: the stock model and torch's AdamW, in one process.

A tiny model goes by "toy", by its name in CONFIGS (language) or by its name in TRANSFORMERS (diffusion).
"""

import copy
from typing import NamedTuple

import diffusers
import numpy as np
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.diffusion.stock import TRANSFORMERS, Latents, diffusion_loss, stock_transformer
from tests.jobs import CONFIGS, GLOBAL_BATCH, LORA, OPTIMIZER, SEQ_LEN
from tests.stock_balancing import balancing_gradient_term
from tests.stock_documents import chat_loss, dpo_loss
from tests.toy_family import ToyModel, toy_samples

#: The gap between 1 and the next number.
EPSILON = {"bf16": 2**-7, "fp16": 2**-10}

_IGNORED_LABEL = -100
#: Some samples have fewer labels than tokens, by their positions in a batch. Micro-batches thus differ in weight.
_LABEL_COUNTS = {1: 0, 2: SEQ_LEN // 2, 5: SEQ_LEN - 3}


def stock_model(model):
    """Build a tiny model with its own library. `model` is its name, or a language model's config."""
    if model == "toy":
        return ToyModel()
    if isinstance(model, str) and model in TRANSFORMERS:
        return stock_transformer(model)

    settings = CONFIGS[model] if isinstance(model, str) else model
    config = AutoConfig.for_model(**copy.deepcopy(settings))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def scattered(model, seed=0):
    """Add noise to every weight of `model`, so that none is 0 or 1 and all are large enough for attention to matter."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn(parameter.shape, generator=generator))
    return model


def samples_for(model, updates=3):
    """Return the samples for `updates` global batches of the named tiny model."""
    count = updates * GLOBAL_BATCH
    if model == "toy":
        return toy_samples(count)
    if model in TRANSFORMERS:
        return Latents(model, count, GLOBAL_BATCH)

    random = np.random.default_rng(1)
    rows = random.integers(CONFIGS[model]["vocab_size"], size=(count, SEQ_LEN + 1))
    samples = []
    for index, row in enumerate(rows):
        label_count = _LABEL_COUNTS.get(index % GLOBAL_BATCH, SEQ_LEN)
        labels = row[1:].copy()
        labels[label_count:] = _IGNORED_LABEL
        samples.append({"tokens": row[:-1], "labels": labels})
    return samples


def global_batches(samples):
    """Cut the samples into the batches of consecutive updates."""
    return [samples[start : start + GLOBAL_BATCH] for start in range(0, len(samples), GLOBAL_BATCH)]


def mean_loss(model, samples):
    """Return a stock model's weighted mean loss over the samples. A balancing loss adds only to its gradient."""
    return _mean_task_loss(model, samples) + balancing_gradient_term(model, samples)


def _mean_task_loss(model, samples):
    if isinstance(model, diffusers.ModelMixin):
        return diffusion_loss(model, samples)
    if isinstance(model, ToyModel):
        return _toy_mean_loss(model, samples)
    if "stock_reference" in samples[0]:
        return dpo_loss(model, samples)
    if "document_lengths" in samples[0]:
        return chat_loss(model, samples)

    tokens = torch.from_numpy(np.stack([sample["tokens"] for sample in samples]))
    labels = torch.from_numpy(np.stack([sample["labels"] for sample in samples]))
    logits = model(tokens).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _toy_mean_loss(model, samples):
    """The toy model's samples differ in shape, so each runs as a batch of its own."""
    summed_loss = 0
    total_weight = 0
    for sample in samples:
        batch = {key: torch.from_numpy(value)[None] for key, value in sample.items()}
        summed_loss = summed_loss + model(batch)
        total_weight = total_weight + batch["weight"].sum()
    return summed_loss / total_weight


def parameters(model):
    """Return a model's parameters by name, without the parts that PEFT inserts into the names."""
    by_name = {}
    for peft_name, parameter in model.named_parameters():
        name = peft_name.replace(".base_layer", "").replace(".default", "")
        by_name[name] = parameter
    return by_name


def with_weights(name, weights):
    """Build the named stock model with `weights`, which are arrays by name. It gets PEFT's LoRA if they have that."""
    model = stock_model(name)

    lora_targets = [key.removesuffix(".lora_A.weight") for key in weights if key.endswith(".lora_A.weight")]
    if lora_targets:
        config = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules=lora_targets)
        config.fan_in_fan_out = "gpt2" in name
        model = peft.get_peft_model(model, config).get_base_model()

    saved_names = model.state_dict().keys()
    saved_buffers = {key: buffer for key, buffer in model.named_buffers() if key in saved_names}
    tensors = parameters(model) | saved_buffers
    assert tensors.keys() == weights.keys()
    with torch.no_grad():
        for key, tensor in tensors.items():
            tensor.copy_(torch.from_numpy(weights[key]))
    return model


class PlainUpdate(NamedTuple):
    loss: float
    grad_norm: float


def _backward(model, batch):
    loss = mean_loss(model, batch)
    loss.backward()
    return loss


def backward_in_bf16(model, batch):
    """Compute the gradients with a bf16 copy of a language model, and give them to its fp32 master weights."""
    working_copy = copy.deepcopy(model)
    for parameter in working_copy.parameters():
        parameter.data = parameter.data.bfloat16()
    # transformers' own loss takes the logits in fp32 too.
    working_copy.get_output_embeddings().register_forward_hook(lambda module, inputs, logits: logits.float())

    loss = _backward(working_copy, batch)
    for master, parameter in zip(model.parameters(), working_copy.parameters(), strict=True):
        master.grad = parameter.grad.float()
    return loss


def plain_loop(model, batches, rates=None, settings=OPTIMIZER, backward=_backward):
    """Train `model` on each batch in turn, and yield a PlainUpdate for each. `rates` overrides the learning rate."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim >= 2]
    vectors = [parameter for parameter in trained if parameter.ndim < 2]
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}],
        lr=settings["lr"],
        betas=settings["betas"],
        eps=settings["eps"],
        weight_decay=settings["weight_decay"],
    )

    for index, batch in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = rates[index] if rates else settings["lr"]
        optimizer.zero_grad()
        loss = backward(model, batch)
        grad_norm = torch.nn.utils.clip_grad_norm_(trained, settings["clip_grad_norm"])
        optimizer.step()
        yield PlainUpdate(loss.item(), grad_norm.item())


class _GradientTolerance(NamedTuple):
    """A gradient may be off by one fraction of its own norm, plus another of the norm of all the gradients."""

    of_own_norm: float
    of_total_norm: float


def _gradient_tolerance(precision):
    if precision == "fp32":
        return _GradientTolerance(of_own_norm=1e-5, of_total_norm=1e-7)
    return _GradientTolerance(of_own_norm=8 * EPSILON[precision], of_total_norm=EPSILON[precision] / 8)


def assert_gradients(name, samples, trace, precision="fp32"):
    """Assert that in every update of a Trace, each gradient is what the stock model has in fp32 at the same weights."""
    tolerance = _gradient_tolerance(precision)
    for weights, batch, grads in zip(trace.weights, global_batches(samples), trace.grads, strict=False):
        model = with_weights(name, weights)
        mean_loss(model, batch).backward()
        trained = {key: parameter for key, parameter in parameters(model).items() if parameter.requires_grad}
        expected = {key: parameter.grad.numpy() for key, parameter in trained.items()}
        assert grads.keys() == expected.keys()

        squared_norms = [np.square(grad, dtype=np.float64).sum() for grad in expected.values()]
        total_norm = np.sqrt(sum(squared_norms))
        for key, grad in expected.items():
            allowed_error = tolerance.of_own_norm * np.linalg.norm(grad) + tolerance.of_total_norm * total_norm
            assert np.linalg.norm(grads[key] - grad) <= allowed_error, key


def assert_parity(name, samples, trace):
    """Assert that an fp32 Trace has the stock model's gradients, and stays with the plain loop over the updates."""
    assert_gradients(name, samples, trace)

    batches = global_batches(samples)
    model = with_weights(name, trace.weights[0])
    plain_updates = list(plain_loop(model, batches))
    assert trace.losses == pytest.approx([update.loss for update in plain_updates], rel=1e-4)
    grad_norms = [step.grad_norm for step in trace.steps]
    assert grad_norms == pytest.approx([update.grad_norm for update in plain_updates], rel=1e-4)

    # This bound is tighter than one update's weight decay, which is 1e-3 of the weight.
    for key, parameter in parameters(model).items():
        error = np.linalg.norm(trace.weights[-1][key] - parameter.detach().numpy())
        assert error <= 3e-4 * parameter.norm(), key

    # A Trace evaluates the first batch after the second update.
    evaluated_model = with_weights(name, trace.weights[2])
    assert trace.eval_loss == pytest.approx(mean_loss(evaluated_model, batches[0]).item(), rel=1e-5)
