"""xbackend: the same training on every layout, engine and chip.

The names in `__all__` are the whole public Python API. Importing the package loads no torch.
"""

from typing import TYPE_CHECKING, Any

from xbackend.errors import InputError, RunError

if TYPE_CHECKING:
    from xbackend.backend import Backend

__all__ = ["InputError", "RunError", "open_backend"]


def open_backend(platform: str | None = None, *, emulate: bool = False, **intents: Any) -> "Backend":
    """Set this process up for `platform` (default: detected) and join its launcher's process group.

    `intents` are the keys of a job's `[backend]` table. Call this before anything touches the device, which reads
    its variables once.
    """
    # Resolved by name, so that the torch-free modules under this package do not depend on the launch code.
    from xbackend.spec.registry import load_object

    backend: Backend = load_object("xbackend.launch.library:open_backend")(platform, emulate, intents)
    return backend
