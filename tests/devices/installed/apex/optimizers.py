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
        state = self.state[parameter]
        first, second = group["betas"]
        mean = state.setdefault("exp_avg", torch.zeros_like(parameter))
        square = state.setdefault("exp_avg_sq", torch.zeros_like(parameter))
        mean.lerp_(parameter.grad, 1 - first)
        square.lerp_(parameter.grad.square(), 1 - second)
        deviation = (square / (1 - second ** group["step"])).sqrt() + group["eps"]
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.addcdiv_(mean / (1 - first ** group["step"]), deviation, value=-group["lr"])
