"""The private names by which transformers 5 marks the experts and the routers of its models."""

from torch import nn


def is_standard_experts(module: nn.Module) -> bool:
    """Return whether the module's class is decorated with `use_experts_implementation`."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate") and hasattr(module, "down_proj")


def find_router_recorders(model: nn.Module) -> dict[type, int]:
    """Return each class whose results have a router's logits, with their position among those results."""
    positions = {}
    for module in model.modules():
        recorded = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in recorded if isinstance(recorded, list) else [recorded]:
            target_class = getattr(recorder, "target_class", None)
            if target_class is not None:
                positions[target_class] = recorder.index
    return positions
