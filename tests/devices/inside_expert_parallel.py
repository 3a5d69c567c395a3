"""One layer of experts over two simulated GPUs. test_experts.py runs this in each rank."""

import torch
import torch.distributed as dist
from simulated_device import native
from xbackend.models.experts.arithmetic import make_arithmetic

from tests.models.test_expert_arithmetic import EXPERTS, build_experts, make_inputs
from xbackend.engines.experts.exchange import ExpertParallel
from xbackend.kernels.experts import Routing
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


def count_waits_of_layers(rank_info):
    """Return how often the host waits for the device in each pass. Each rank has half of the layer's experts."""
    with backend_spec("cuda").load(Intents()) as backend:
        backend.start(rank_info)
        module = build_experts("qwen3_moe").to(backend.device, torch.bfloat16)
        hidden, routing = make_inputs()
        hidden = hidden.detach().to(backend.device, torch.bfloat16).requires_grad_()
        choices = (2 * routing.choices).to(backend.device)
        weights = routing.weights.detach().to(backend.device).requires_grad_()
        exchange = ExpertParallel(dist.group.WORLD, replica=0)
        arithmetic = make_arithmetic(module, backend.fused)

        native.take_waits()
        output = exchange.apply_experts(hidden, Routing(choices, weights), arithmetic, experts=2 * EXPERTS)
        forward_waits = sum(native.take_waits().values())
        output.sum().backward()
        return {"forward": forward_waits, "backward": sum(native.take_waits().values())}
