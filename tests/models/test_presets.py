"""The presets of published language models, held to the sizes that their makers state."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from xbackend.spec.registry import find_family_by

#: The parameters in each model's published files. DeepSeek-V3's are without its layer for multi-token prediction.
PUBLISHED_PARAMETERS = {
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "deepseek-v3": 671_026_404_352,
}


@pytest.mark.parametrize(("preset", "parameters"), PUBLISHED_PARAMETERS.items())
def test_a_preset_has_the_published_parameters(preset, parameters):
    spec = find_family_by("presets", preset)
    config = spec.merge(spec.presets[preset], {})

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))

    assert model.num_parameters() == parameters
