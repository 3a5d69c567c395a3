"""torch's AdamW, as every engine uses it."""

import torch


def create_state(optimizer: torch.optim.Optimizer) -> None:
    """Make the moments now. Made by the first update, they would land between activations and fragment memory."""
    for group in optimizer.param_groups:
        for master in group["params"]:
            optimizer.state[master] = {
                "step": torch.zeros((), dtype=torch.float32, device=master.device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
