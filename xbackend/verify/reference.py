"""The reference: the stock model, its own loss and torch's AdamW, in one process on the CPU, in fp32.

It shares the starting weights and the samples with a job's run, and nothing else.
"""

import math
from collections.abc import Sequence

import torch

from xbackend.family import named_tensors
from xbackend.launch.plan import Setup
from xbackend.pieces import Piece
from xbackend.training.batches import micro_batches
from xbackend.training.setup import fill_start, load_data, load_family
from xbackend.verify.probe import Readings, layers_of
from xbackend.verify.sketch import sketch_together
from xbackend.verify.trace import Subject, Trace


def trace_reference(setup: Setup, subject: Subject, units: Sequence[Sequence[str]]) -> Trace:
    job = setup.job.with_values(
        train={"micro_batch_size": 1},
        parallel={"tp": 1, "pp": 1, "cp": 1},
        cluster={"nodes": 1, "devices_per_node": 1},
    )
    family, samples, settings = load_family(setup.model, "fp32"), load_data(setup).train, job.optimizer
    model = family.build_plain().train()
    tensors = named_tensors(model, family)
    fill_start((Piece.whole(name, tensor) for name, tensor in tensors.items()), setup, family)
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    groups = [
        {"params": [p], "weight_decay": settings.weight_decay * (p.ndim > 1 or settings.decay_1d)}
        for p in trained.values()
    ]
    optimizer = torch.optim.AdamW(groups, settings.lr, (settings.betas[0], settings.betas[1]), settings.eps)
    weights = [Piece.whole(name, tensor) for name, tensor in trained.items()]
    start = sketch_together(weights)
    readings, losses, norms = Readings(), [], []
    for step in range(1, subject.steps + 1):
        hooks = readings.watch(model, units) if step == 1 else []
        batches = micro_batches(job, family, samples, 0, step)
        weight = sum(micro.loss_weight for micro in batches) or 1.0
        losses.append(0.0)
        for micro in batches:
            loss = family.plain_loss(model, micro.batch) / weight
            loss.backward()
            losses[-1] += loss.item()
        for hook in hooks:
            hook.remove()
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
        if step == 1:
            readings.add_gradients(Piece.whole(name, gradient, "grad") for name, gradient in gradients.items())
        # In fp64, since torch's fp32 norm of a large tensor is less exact than what is compared here.
        norm = math.hypot(*(float(torch.linalg.vector_norm(g, dtype=torch.float64)) for g in gradients.values()))
        norms.append(norm)
        if settings.clip_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(trained.values(), settings.clip_grad_norm, torch.tensor(norm))
        optimizer.step()
        optimizer.zero_grad()
    return Trace(
        made_on="the stock model in one process on the CPU",
        arithmetic="fp32",
        subject=subject,
        losses=losses,
        grad_norms=norms,
        layers=layers_of(units, [readings]),
        movement=sketch_together(weights) - start,
    )
