"""xbackend: the same training on every layout, engine and chip.

The names in `__all__` are the whole public Python API. Importing the package loads no torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xbackend.backend import Backend
    from xbackend.engines.mesh.api import ProcessMesh, parallelize, shard_tensor
    from xbackend.errors import InputError, RunError

__all__ = ["InputError", "ProcessMesh", "RunError", "open_backend", "parallelize", "shard_tensor"]


def __getattr__(name: str) -> Any:
    """Import each public name on first use.

    Some of the names need torch, and `xb` cannot handle Ctrl-C until this module has been imported, so it must be fast.
    """
    if name not in __all__:
        raise AttributeError(f"module 'xbackend' has no attribute {name!r}")
    from xbackend.spec.registry import load_object

    if name in ("InputError", "RunError"):
        return load_object(f"xbackend.errors:{name}")
    return load_object(f"xbackend.engines.mesh.api:{name}")


def open_backend(platform: str | None = None, *, emulate: bool = False, **intents: Any) -> "Backend":
    """Set this process up for `platform` (default: detected) and join its launcher's process group.

    `intents` are the keys of a job's `[backend]` table. Call this before anything touches the device, which reads
    its variables once.
    """
    from xbackend.spec.registry import load_object

    # Resolved by name, so that the torch-free modules under this package do not depend on the launch code.
    backend: Backend = load_object("xbackend.launch.library:open_backend")(platform, emulate, intents)
    return backend
