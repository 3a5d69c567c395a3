"""TRL's wheel, which `make test` unpacks outside the environment. It has real chat templates, and TRL's trainers."""

import os
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[1] / ".venv-trl" / "packages"


def require_trl() -> Path:
    """Return the folder to put on `sys.path`. Without it, skip the test, or fail it if XB_REQUIRE_TRL is set."""
    if not (PACKAGES / "trl").is_dir():
        assert not os.environ.get("XB_REQUIRE_TRL"), f"{PACKAGES} is missing"
        pytest.skip("needs TRL's wheel: run `make .venv-trl/.installed`")
    return PACKAGES
