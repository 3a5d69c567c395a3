"""The diffusion specs refuse a malformed config as bad input."""

import pytest

from xbackend.errors import InputError
from xbackend.spec.registry import family_spec


@pytest.mark.parametrize("value", [128, [128], "128x128"])
def test_hidream_refuses_a_max_resolution_that_is_not_two_numbers(value):
    with pytest.raises(InputError, match="max_resolution"):
        family_spec("hidream").merge({}, {"max_resolution": value})
