"""A DeviceMesh that takes its arguments as PaddlePaddle's `ProcessMesh` does, and its device from the backend."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from xbackend.backend import Backend
from xbackend.errors import InputError


class ProcessMesh(DeviceMesh):
    """Ranks in a grid, on the open backend's devices: `ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])`."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        backend = Backend.active
        if backend is None:
            raise InputError("a ProcessMesh needs devices. Make it inside `with xbackend.open_backend():`.")

        ranks = torch.as_tensor(mesh, device="cpu")
        if not dim_names:
            dim_names = [f"d{index}" for index in range(ranks.ndim)]
        names = list(dim_names)
        if len(names) != ranks.ndim or len(set(names)) != ranks.ndim:
            raise InputError(
                f"the mesh has {ranks.ndim} dimensions, but dim_names is {names}. Give each a unique name."
            )

        listed = ranks.flatten().tolist()
        running = list(range(dist.get_world_size()))
        has_duplicates = len(set(listed)) < len(listed)
        if has_duplicates or not set(listed).issubset(running):
            raise InputError(
                f"the mesh lists the ranks {listed}, but the running ranks are {running}. List each at most once."
            )

        super().__init__(backend.device.type, ranks, mesh_dim_names=tuple(names))
        # The process groups that torch has just made do not have the backend's timeout yet.
        backend.apply_timeout()
