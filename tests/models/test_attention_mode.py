"""`AttentionThrough` forwards plain attention calls, and refuses those whose options it would lose."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from xbackend.models.attention_mode import AttentionThrough

STATES = torch.ones(1, 2, 4, 8)
MASK = torch.ones(4, 4, dtype=torch.bool).tril()


def return_scale(query, key, value, *, scale):
    return scale


def test_the_scale_is_forwarded():
    with AttentionThrough(return_scale):
        assert scaled_dot_product_attention(STATES, STATES, STATES, scale=0.5) == 0.5


def test_a_positional_mask_is_not_taken_for_the_scale():
    with pytest.raises(NotImplementedError, match="attn_mask"), AttentionThrough(return_scale):
        scaled_dot_product_attention(STATES, STATES, STATES, MASK)


@pytest.mark.parametrize("options", [{"attn_mask": MASK}, {"dropout_p": 0.1}, {"is_causal": True}])
def test_an_option_that_would_be_lost_is_refused(options):
    with pytest.raises(NotImplementedError, match="cannot forward"), AttentionThrough(return_scale):
        scaled_dot_product_attention(STATES, STATES, STATES, **options)
