"""The two optimizers that megatron-core imports from Apex."""

import torch

FusedSGD = torch.optim.SGD


class FusedAdam(torch.optim.Optimizer):
    """AdamW that counts its steps per group, as Apex's and Transformer Engine's do. torch counts them per parameter."""

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                self._update(parameter, group)

    def _update(self, parameter, group):
        """Apply one step of AdamW to `parameter`, with the step count of its group."""
        beta1, beta2 = group["betas"]
        state = self.state[parameter]
        exp_avg = state.setdefault("exp_avg", torch.zeros_like(parameter))
        exp_avg_sq = state.setdefault("exp_avg_sq", torch.zeros_like(parameter))
        exp_avg.lerp_(parameter.grad, 1 - beta1)
        exp_avg_sq.lerp_(parameter.grad.square(), 1 - beta2)

        bias_correction1 = 1 - beta1 ** group["step"]
        bias_correction2 = 1 - beta2 ** group["step"]
        denominator = (exp_avg_sq / bias_correction2).sqrt() + group["eps"]

        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.addcdiv_(exp_avg / bias_correction1, denominator, value=-group["lr"])
