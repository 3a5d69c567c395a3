"""Reads the default weight of the balancing loss from a stock model's config."""

from typing import NamedTuple

from xbackend.errors import InputError
from xbackend.family import StockModel
from xbackend.libraries.transformers_routing_compat import is_standard_experts

#: The keys of a coefficient that has the scale of transformers' loss, and so of ours.
_COEFFICIENT_KEYS = ("router_aux_loss_coef", "aux_loss_coef")
#: The key of DeepSeek's factor, which Moonlight and Kimi K2 have too. transformers does not read it.
_DEEPSEEK_KEY = "aux_loss_alpha"
_CHOICES_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k")


class Coefficient(NamedTuple):
    weight: float
    #: The config's key, or the formula that converts it. Empty if the config has none.
    origin: str


def find_coefficient(model: StockModel) -> Coefficient:
    """Return the config's coefficient of the balancing loss, or 0 if it has none."""
    for key in _COEFFICIENT_KEYS:
        weight = read_config_number(model, (key,))
        if weight:
            return Coefficient(weight, origin=key)

    alpha = read_config_number(model, (_DEEPSEEK_KEY,))
    if not alpha:
        return Coefficient(0.0, origin="")
    layers = sum(is_standard_experts(module) for module in model.modules())
    choices = read_config_number(model, _CHOICES_KEYS)
    if not layers:
        # No balancing loss applies to such a model, and the job's checks say so.
        return Coefficient(alpha, origin=_DEEPSEEK_KEY)
    if not choices:
        raise InputError(f"the config has {_DEEPSEEK_KEY}, but no {_CHOICES_KEYS[0]} to convert it with. Remove it.")

    # DeepSeek's loss is ours divided by the experts per token, and is summed over the layers, where ours is their mean.
    formula = f"{_DEEPSEEK_KEY} = {alpha:g}, times {layers} layer(s) of experts, over {choices:g} expert(s) per token"
    return Coefficient(alpha * layers / choices, origin=formula)


def read_config_number(model: StockModel, keys: tuple[str, ...]) -> float:
    """Return the first of these numbers that the language model's config has, or 0. DBRX has them in `ffn_config`."""
    config = model.config.get_text_config()
    for table in (config, getattr(config, "ffn_config", None)):
        for key in keys:
            value = getattr(table, key, None)
            if isinstance(value, int | float):
                return float(value)
    return 0.0
