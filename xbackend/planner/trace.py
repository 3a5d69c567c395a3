"""What each unit of the real model holds and does, from one forward and backward pass of each kind on meta tensors."""

import contextlib
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from xbackend.data.samples import Sample
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.stage import Step
from xbackend.engines.stored import in_float8
from xbackend.family import Batch, Family, Streams
from xbackend.hardware.table import Hardware
from xbackend.job.schema import Job, Memory
from xbackend.kernels.tracer import OperatorCost, Tracer, tensors_in
from xbackend.planner.meta_device import FusedDropout, TracedBackend, TracedSplit
from xbackend.spec.registry import backend_spec


@dataclass(frozen=True)
class Passes:
    """Of one unit and one micro-batch, without recompute. Memory is in bytes."""

    #: The streams that it takes and replaces, and those that it only hands on.
    inputs: float = 0
    handed_on: float = 0
    #: From its forward pass until its backward pass.
    kept: float = 0
    attention_results: float = 0
    forward_peak: float = 0
    backward_peak: float = 0
    #: The micro-batch itself, which the input unit accounts for.
    batch: float = 0
    forward: OperatorCost = field(default_factory=OperatorCost)
    backward: OperatorCost = field(default_factory=OperatorCost)
    #: For MFU. Attention's backward pass counts as two forward ones, though its kernel does more.
    model_flops: float = 0

    def toward(self, other: "Passes", share: float) -> "Passes":
        """On the line through the two. All of it grows evenly with the samples, over what the weights cost."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Passes(*(ours * (1 - share) + theirs * share for ours, theirs in pairs))

    def with_heads(self, queries: float, exchanged: float) -> "Passes":
        """With so many times the query heads in attention, and so many times the bytes in and out of it."""
        added = self.forward.attention_bytes * (exchanged - 1)
        forward, backward = (
            replace(w, attention_flops=w.attention_flops * queries, attention_bytes=w.attention_bytes * exchanged)
            for w in (self.forward, self.backward)
        )
        grown = {name: getattr(self, name) + added for name in ("kept", "forward_peak", "backward_peak")}
        return replace(
            self, forward=forward, backward=backward, attention_results=self.attention_results * queries, **grown
        )


@dataclass(frozen=True)
class Weights:
    """Of one unit, on one tensor-parallel rank."""

    trained: int
    #: In elements, and in bytes as they are stored between uses.
    frozen: int
    frozen_bytes: int
    buffer_bytes: int
    #: Of `trained + frozen`, those that are the input unit's too.
    tied: int
    largest: int


class ModelTrace:
    """For one degree of tensor parallelism, and any pipeline, context parallelism, recompute and micro-batch."""

    def __init__(self, job: Job, family: Family, hardware: Hardware, sample: Sample, samples: int) -> None:
        """It is exact for `samples` and for twice as many."""
        self._tracer, self._samples = Tracer(), samples
        self._backend = TracedBackend(job, hardware, self._tracer)
        self._dropout = FusedDropout if backend_spec(hardware.platform).is_accelerator else contextlib.nullcontext
        whole = job.with_values(parallel={"pp": 1, "cp": 1, "virtual_stages": 1}).model_copy(
            update={"memory": Memory()}
        )
        split = TracedSplit(job, family.dtype, self._tracer) if job.parallel.tp > 1 else None
        layout = RankLayout(whole, family, self._backend, MeshCoordinates(), split)
        steps: list[Step] = list(layout.stages[0].steps)  # type: ignore[arg-type]
        names = {id(tensor): name for name, tensor in layout.model.named_parameters()}
        self.weights = [_weights(job, family, step, steps[0], names) for step in steps]
        # Blocks with the same modules and shapes are of one kind.
        signatures = [
            (type(step.members[0]), *((x.shape, x.requires_grad) for x in step.parameters()))
            if step.is_block
            else index
            for index, step in enumerate(steps)
        ]
        if not self.weights[0].trained:
            signatures[1] = 1  # The first block's inputs then need no gradients, and those of the others do.
        #: Per unit, the first unit of its kind.
        self.kinds = [signatures.index(signature) for signature in signatures]
        self._passes: dict[tuple[int, int], dict[int, Passes]] = {}
        self._ends = [self._trace(steps, family.make_batch([sample] * count)) for count in (samples, 2 * samples)]

    def passes(self, samples: int, cp: int) -> dict[int, Passes]:
        """By kind. Where `cp` does not divide the heads, keys are repeated for each query, and heads are padded."""
        if (samples, cp) not in self._passes:
            (few, many), (heads, kv_heads) = self._ends, self._backend.heads
            padded, share = heads + -heads % cp, samples / cp / self._samples - 1
            growth = padded / heads, (padded + (padded if kv_heads % cp else kv_heads)) / (heads + kv_heads)
            self._passes[samples, cp] = {kind: few[kind].toward(many[kind], share).with_heads(*growth) for kind in few}
        return self._passes[samples, cp]

    def _trace(self, steps: list[Step], on_host: Batch) -> dict[int, Passes]:
        batch = {name: x.to("meta") if isinstance(x, Tensor) else x for name, x in on_host.items()}
        found, streams = {}, Streams()
        for kind in dict.fromkeys(self.kinds):
            found[kind], streams = self._unit(steps[kind], streams, batch, sum(x.nbytes for x in tensors_in(batch)))
        return found

    def _unit(self, step: Step, leaves: Streams, batch: Batch, batch_bytes: int) -> tuple[Passes, Streams]:
        tracer, trained = self._tracer, [weight for weight in step.parameters() if weight.requires_grad]
        # Where a gradient is kept is the engine's affair.
        hooks = [weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", None)) for weight in trained]
        base = tracer.peak = tracer.live
        with tracer:
            streams = {name: leaf.clone() for name, leaf in leaves.items()}
            tracer.work, self._backend.attention_results = OperatorCost(), 0
            with self._dropout():
                results = step(streams, batch, 0)
            forward, forward_peak, tracer.work = tracer.work, tracer.peak - base, OperatorCost()
            handed_on = {name: streams[name] for name in streams if results.get(name) is streams[name]}
            shared = sum(x.nbytes for x in handed_on.values())
            inputs = sum(x.nbytes for x in streams.values()) - shared
            shapes = {name: (x.shape, x.dtype, x.requires_grad) for name, x in results.items()}
            edges = {name: get_gradient_edge(x) for name, x in results.items() if x.requires_grad}
            del streams, results
            kept, tracer.peak = tracer.live - base - shared, tracer.live
            if edges:
                gradients = [torch.empty(shapes[name][0], dtype=shapes[name][1], device="meta") for name in edges]
                torch.autograd.backward(list(edges.values()), gradients)
        for hook in hooks:
            hook.remove()
        peaks = forward_peak - shared, tracer.peak - base - shared
        flops = forward.matmul_flops + tracer.work.matmul_flops + 3 * forward.attention_flops
        passes = Passes(
            inputs, shared, kept, self._backend.attention_results, *peaks, batch_bytes, forward, tracer.work, flops
        )
        return passes, {
            name: torch.empty(shape, dtype=dtype, device="meta", requires_grad=has_gradient)
            for name, (shape, dtype, has_gradient) in shapes.items()
        }


def _weights(job: Job, family: Family, step: Step, first: Step, names: dict[int, str]) -> Weights:
    own, firsts = list(step.parameters()), {id(x) for x in first.parameters()} if step is not first else set()
    frozen = [x for x in own if not x.requires_grad]
    return Weights(
        trained=sum(x.numel() for x in own if x.requires_grad),
        frozen=sum(x.numel() for x in frozen),
        frozen_bytes=sum(
            x.numel() if step.is_block and in_float8(job, family, names[id(x)], x) else x.nbytes for x in frozen
        ),
        buffer_bytes=sum(x.nbytes for x in step.buffers()),
        tied=sum(x.numel() for x in own if id(x) in firsts),
        largest=max((x.numel() for x in own if x.requires_grad), default=0),
    )
