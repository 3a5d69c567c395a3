"""Run the reference for `xb verify`: the stock (unmodified) library model with torch's AdamW, in one CPU process.

The reference shares only two things with a job's run: the samples, and any randomly initialized weights. Its result is
a `Trace` of losses, gradient norms and count sketches, which are short linear projections of tensors.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from xbackend.engines.base import MicroBatch
from xbackend.engines.nf4 import Nf4Matrix
from xbackend.engines.stored import FLOAT8, is_quantized
from xbackend.family import DTYPES, Family, named_tensors
from xbackend.job.optimizer import adamw_arguments
from xbackend.job.schema import Job
from xbackend.modeling.loading import load_family
from xbackend.pieces import Piece
from xbackend.runplan import Setup
from xbackend.training.batches import build_micro_batches
from xbackend.training.starting_scores import with_starting_scores
from xbackend.verify.balancing import PlainBalancing
from xbackend.verify.probe import LayerStatistics, UnitModules, merge_into_layers
from xbackend.verify.sketch import sketch_trained_weights
from xbackend.verify.stock import load_stock_model
from xbackend.verify.trace import Trace, TrainingIdentity

#: A fixed loss scale, which keeps small fp16 gradients from underflowing.
_FP16_LOSS_SCALE = 256.0


def trace_reference(setup: Setup, identity: TrainingIdentity, units: UnitModules, precision: str = "fp32") -> Trace:
    """Train the stock model for `identity.steps` updates, and return its trace.

    `units` groups the module names into the input layers, each transformer block, and the output layers.
    The optimizer always updates fp32 weights. In half precision, the passes run on a rounded copy of those.
    """
    job = setup.job.with_values(
        train={"micro_batch_size": 1},
        parallel={"tp": 1, "pp": 1, "cp": 1},
        cluster={"nodes": 1, "devices_per_node": 1},
    )
    family = load_family(setup.model, "fp32")
    samples = setup.data.splits(job).train

    model = load_stock_model(setup, family).train()
    tensors = named_tensors(model, family)
    if not setup.model.is_source_nf4:
        _round_quantized_weights(tensors, job=job, family=family, units=units)
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    optimizer = _build_adamw(job, trained.values())

    weights = [Piece.unsharded(name, tensor) for name, tensor in trained.items()]
    starting_weights = sketch_trained_weights(weights)

    # This family also makes the batches, since a diffusion model's inputs have the precision of its weights.
    working_family = family if precision == "fp32" else load_family(setup.model, precision)
    balancing = PlainBalancing(working_family, job.moe)
    working = _WorkingModel(model, trained, family=working_family, precision=precision, balancing=balancing)
    samples = with_starting_scores(samples, job, working_family, score=working.score, dp_rank=0, steps=identity.steps)

    statistics = LayerStatistics()
    losses = []
    grad_norms = []
    for step in range(1, identity.steps + 1):
        batches = build_micro_batches(job, working_family, samples, dp_rank=0, step=step)
        if step == 1:
            with statistics.recording_activations(working.module, units):
                loss = working.backward(batches)
            gradients = [Piece.unsharded(name, _gradient_or_zeros(weight), "grad") for name, weight in trained.items()]
            statistics.add_gradients(gradients)
            del gradients  # The pieces would keep the first update's gradients in memory.
        else:
            loss = working.backward(batches)

        grad_norm = _compute_gradient_norm(trained.values())
        max_norm = job.optimizer.clip_grad_norm
        if max_norm:
            torch.nn.utils.clip_grads_with_norm_(trained.values(), max_norm, torch.tensor(grad_norm))
        optimizer.step()
        optimizer.zero_grad()
        balancing.update_biases(model)

        losses.append(loss)
        grad_norms.append(grad_norm)

    return Trace(
        produced_by="the stock model in one process on the CPU",
        number_format=precision,
        identity=identity,
        losses=losses,
        grad_norms=grad_norms,
        layers=merge_into_layers(units, [statistics]),
        weight_change=sketch_trained_weights(weights) - starting_weights,
    )


class _WorkingModel:
    """The model that runs the forward and backward passes: the fp32 master model, or its copy in half precision."""

    def __init__(
        self,
        master: nn.Module,
        trained_weights: Mapping[str, Tensor],
        *,
        family: Family,
        precision: str,
        balancing: PlainBalancing,
    ) -> None:
        """`trained_weights` are the tensors of `master` that get gradients. `family` computes in `precision`."""
        self._master = master
        self._trained_weights = trained_weights
        self._family = family
        self._balancing = balancing
        self._loss_scale = _FP16_LOSS_SCALE if precision == "fp16" else 1.0
        self._is_copy = precision != "fp32"

        self.module = copy.deepcopy(master) if self._is_copy else master
        # Only the parameters are cast, and all of them, since PEFT makes its adapters in fp32.
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(DTYPES[precision])
        self._working_weights = named_tensors(self.module, family)

    def score(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Return the family's scores for the samples of one update, as (samples, score count)."""
        with torch.no_grad():
            return torch.cat([self._family.plain_scores(self.module, micro_batch.batch) for micro_batch in batches])

    def backward(self, batches: Sequence[MicroBatch]) -> float:
        """Accumulate the gradients of one update in the master model, and return the update's loss."""
        if self._is_copy:
            self.module.load_state_dict(self._master.state_dict())

        # An update without any label has the weight 0, and a loss of 0 too.
        total_weight = sum(micro_batch.loss_weight for micro_batch in batches) or 1.0
        total_loss = 0.0
        for micro_batch in batches:
            with self._balancing.collecting_losses(self.module, micro_batch.batch) as balancing_losses:
                loss = self._family.plain_loss(self.module, micro_batch.batch) / total_weight
            objective = loss + sum(balancing_losses) / total_weight
            (objective * self._loss_scale).backward()
            total_loss += loss.item()
            if self._is_copy:
                self._move_gradients_to_master()
        return total_loss

    def _move_gradients_to_master(self) -> None:
        """Unscale the copy's gradients and add them to the master model's, so that they accumulate in fp32."""
        for name, master_weight in self._trained_weights.items():
            working_weight = self._working_weights[name]
            if working_weight.grad is None:
                continue

            gradient = working_weight.grad.float() / self._loss_scale
            if master_weight.grad is not None:
                gradient += master_weight.grad
            master_weight.grad = gradient
            working_weight.grad = None


def _round_quantized_weights(tensors: Mapping[str, Tensor], *, job: Job, family: Family, units: UnitModules) -> None:
    """Round, in place, the blocks' frozen weights that the job stores in float8 or NF4. They stay fp32 tensors."""
    block_prefixes: list[str] = []
    for modules in units[1:-1]:
        block_prefixes += [f"{module}." for module in modules]

    for name, tensor in tensors.items():
        is_in_block = name.startswith(tuple(block_prefixes))
        if not is_in_block or not is_quantized(job, family, name, tensor):
            continue
        if job.memory.frozen_dtype == "float8":
            tensor.data = tensor.to(FLOAT8).float()
            continue

        is_transposed = family.base.plan.is_transposed(name.removesuffix(".weight"))
        matrix = Nf4Matrix(tuple(tensor.shape), is_transposed)
        # Like transformers, a job casts a weight to its precision before it quantizes the weight.
        stored = matrix.quantize(tensor.to(DTYPES[job.train.precision]))
        tensor.data = matrix.dequantize(stored, torch.float32).contiguous()


def _build_adamw(job: Job, weights: Iterable[Tensor]) -> torch.optim.AdamW:
    """Return torch's AdamW with the job's settings. Biases and norms decay only if the job says so."""
    settings = job.optimizer
    groups = []
    for weight in weights:
        decays = weight.ndim > 1 or settings.decay_1d
        groups.append({"params": [weight], "weight_decay": settings.weight_decay if decays else 0.0})

    arguments = adamw_arguments(settings)
    return torch.optim.AdamW(groups, lr=settings.lr, betas=arguments.betas, eps=arguments.eps)


def _gradient_or_zeros(weight: Tensor) -> Tensor:
    """Return a weight's gradient, which is zero if the loss does not depend on the weight."""
    if weight.grad is None:
        return torch.zeros_like(weight)
    return weight.grad


def _compute_gradient_norm(weights: Iterable[Tensor]) -> float:
    """Return the norm of all the weights' gradients together."""
    norms = []
    for weight in weights:
        # torch's fp32 norm of a large tensor has an error larger than the tolerance of the comparison.
        norm = torch.linalg.vector_norm(_gradient_or_zeros(weight), dtype=torch.float64)
        norms.append(float(norm))
    return math.hypot(*norms)
