"""The reference: the stock model, its own loss and torch's AdamW, in one process on the CPU, in fp32.

It shares the samples with a job's run, and those starting weights that are random.
"""

import copy
import math
from collections.abc import Sequence

import torch

from xbackend.engines.stored import FLOAT8, in_float8
from xbackend.family import DTYPES, named_tensors
from xbackend.job.optimizer import adamw_arguments
from xbackend.modeling.loading import load_family
from xbackend.pieces import Piece
from xbackend.runplan import Setup
from xbackend.training.batches import micro_batches
from xbackend.verify.probe import Readings, layers_of
from xbackend.verify.sketch import sketch_together
from xbackend.verify.stock import starting_model
from xbackend.verify.trace import Subject, Trace

_FP16_LOSS_SCALE = 256.0


def trace_reference(setup: Setup, subject: Subject, units: Sequence[Sequence[str]], precision: str = "fp32") -> Trace:
    """In half precision, the passes run on a rounded copy of the fp32 weights."""
    job = setup.job.with_values(
        train={"micro_batch_size": 1},
        parallel={"tp": 1, "pp": 1, "cp": 1},
        cluster={"nodes": 1, "devices_per_node": 1},
    )
    family, samples, settings = load_family(setup.model, "fp32"), setup.data.splits(job).train, job.optimizer
    model = starting_model(setup, family).train()
    tensors = named_tensors(model, family)
    in_blocks = tuple(f"{module}." for modules in units[1:-1] for module in modules)
    for name, tensor in tensors.items():
        if name.startswith(in_blocks) and in_float8(job, family, name, tensor):
            tensor.data = tensor.to(FLOAT8).float()
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    groups = [
        {"params": [p], "weight_decay": settings.weight_decay * (p.ndim > 1 or settings.decay_1d)}
        for p in trained.values()
    ]
    optimizer = torch.optim.AdamW(groups, settings.lr, *adamw_arguments(settings))
    weights = [Piece.unsharded(name, tensor) for name, tensor in trained.items()]
    start = sketch_together(weights)
    # It also makes the batches, since a diffusion model's inputs have the precision of its weights.
    working_family = family if precision == "fp32" else load_family(setup.model, precision)
    working = model if precision == "fp32" else copy.deepcopy(model)
    # PEFT makes its adapters in fp32.
    for parameter in working.parameters():
        parameter.data = parameter.data.to(DTYPES[precision])
    copies, scale = named_tensors(working, family), _FP16_LOSS_SCALE if precision == "fp16" else 1.0
    readings, losses, norms = Readings(), [], []
    for step in range(1, subject.steps + 1):
        hooks = readings.watch(working, units) if step == 1 else []
        if working is not model:
            working.load_state_dict(model.state_dict())
        batches = micro_batches(job, working_family, samples, 0, step)
        weight = sum(micro.loss_weight for micro in batches) or 1.0
        losses.append(0.0)
        for micro in batches:
            loss = working_family.plain_loss(working, micro.batch) / weight
            (loss * scale).backward()
            losses[-1] += loss.item()
            for name, master in trained.items() if working is not model else ():
                if (rounded := copies[name].grad) is not None:
                    master.grad = rounded.float() / scale + (0 if master.grad is None else master.grad)
                    copies[name].grad = None
        for hook in hooks:
            hook.remove()
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
        if step == 1:
            readings.add_gradients(Piece.unsharded(name, gradient, "grad") for name, gradient in gradients.items())
        # In fp64, since torch's fp32 norm of a large tensor is less exact than what is compared here.
        norm = math.hypot(*(float(torch.linalg.vector_norm(g, dtype=torch.float64)) for g in gradients.values()))
        norms.append(norm)
        if settings.clip_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(trained.values(), settings.clip_grad_norm, torch.tensor(norm))
        optimizer.step()
        optimizer.zero_grad()
    return Trace(
        made_on="the stock model in one process on the CPU",
        arithmetic=precision,
        subject=subject,
        losses=losses,
        grad_norms=norms,
        layers=layers_of(units, [readings]),
        movement=sketch_together(weights) - start,
    )
