"""Every diffusion example rehearses on each simulated device, with no hub in reach, as it does on the CPU."""

from pathlib import Path

import pytest

from tests.jobs import column

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ("cogvideox_i2v", "cogvideox_t2v", "flux_lora", "hidream_lora", "pyramid_flow", "wan_lora")
#: The cases that `make test` runs. The others belong to the exhaustive suite.
IN_MAKE_TEST = {("cuda", "flux_lora")}
#: The examples train in bf16, so the loss may be off by one rounding, and the gradient norm by four.
TOLERANCE = 2**-7


def cases():
    """Yield every pair of a platform and an example, as a pytest parameter."""
    for platform in ("cuda", "ascend"):
        for name in NAMES:
            marks = () if (platform, name) in IN_MAKE_TEST else pytest.mark.exhaustive
            yield pytest.param(platform, name, marks=marks)


@pytest.mark.parametrize(("platform", "name"), list(cases()))
def test_an_example_rehearses_to_the_cpus_losses_and_gradient_norms(xb, simulated, platform, name):
    command = ("train", EXAMPLES / f"{name}.toml", "--rehearse", "--devices", 1)
    assert xb(*command, "--platform", "cpu", "--output", "cpu").status == 0

    simulated(platform).xb(*command, "--output", "run")

    assert column("loss") == pytest.approx(column("loss", "cpu"), rel=TOLERANCE)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "cpu"), rel=4 * TOLERANCE)
