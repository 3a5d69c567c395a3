"""The implementation of `xbackend.open_backend`, which starts a backend for a user's own training loop."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from xbackend.job.problems import validate
from xbackend.launch.environment import apply_environment
from xbackend.messages import note
from xbackend.ranks import RankInfo, is_msrun_scheduler, launcher_rank_info
from xbackend.spec.backend import Request
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

if TYPE_CHECKING:
    from xbackend.backend import Backend


def open_backend(platform: str | None, emulate: bool, values: Mapping[str, Any]) -> "Backend":
    """Set this process's variables for the `[backend]` keys in `values`, take a device, and join the process group."""
    if is_msrun_scheduler():  # msrun starts the program once more as its scheduler, which must do nothing.
        raise SystemExit(0)
    spec = backend_spec(platform, emulate)
    intents = validate(Intents, values, lambda key: "open_backend")
    for text in apply_environment(spec, Request(intents)):
        note(text)
    backend = spec.load(intents, emulate)
    backend.start(launcher_rank_info() or RankInfo())
    return backend
