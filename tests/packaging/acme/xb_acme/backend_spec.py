"""The torch-free half of the platform."""

import os
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request


def device_count() -> int:
    """A real platform would ask its driver."""
    return int(os.environ.get("ACME_DEVICES", "0"))


class AcmeSpec(BackendSpec):
    name = "acme"
    runtime = "xb_acme.backend:load"
    template = "acme.sh.j2"
    templates = Path(__file__).with_name("templates")
    hardware = Path(__file__).with_name("hardware.toml")

    def is_present(self) -> bool:
        return device_count() > 0

    def device_names(self) -> list[str]:
        return ["Acme 1"] * device_count()

    def environment(self, request: Request) -> Environment:
        env = Environment()
        env.set("ACME_TIMEOUT", request.intents.timeout_seconds)
        env.drop(request.intents, "an Acme has one algorithm", "algorithm")
        return env


SPEC = AcmeSpec()
