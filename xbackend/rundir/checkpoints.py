"""Checkpoint folders: finding, completing and deleting them.

A folder is complete while it has its manifest. While it is written or deleted, the manifest has another name, so
that the folder can still be told from one that is not ours.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from xbackend.errors import InputError
from xbackend.rundir.checksums import first_mismatch, manifest_checksum
from xbackend.rundir.manifest import MANIFEST, Checkpoint, Manifest, altered, read_checkpoint

CHECKPOINTS = "checkpoints"
_UNFINISHED = f"{MANIFEST}.partial"
_DRAFT = f"{MANIFEST}.tmp"


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:08}"


def _step_folders(root: Path) -> list[Path]:
    named = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name)]
    return sorted(named, key=lambda path: int(path.name[5:]))


def checkpoint_folders(root: Path, complete: bool = True) -> list[Path]:
    """The complete ones, or else the unfinished ones, oldest first."""
    ours = [path for path in _step_folders(root) if (path / MANIFEST).exists() or (path / _UNFINISHED).exists()]
    return [path for path in ours if (path / MANIFEST).exists() == complete]


def saved_folders(root: Path) -> list[Path]:
    """The complete ones, and those that have lost their manifest, as in a copy that was cut short. Oldest first."""
    return [
        path
        for path in _step_folders(root)
        if (path / MANIFEST).exists() or (any(path.glob("*.distcp")) and not (path / _UNFINISHED).exists())
    ]


def readable_checkpoints(root: Path) -> list[Checkpoint]:
    """The complete ones whose manifests can be read, oldest first. Their other files are not looked at."""
    checkpoints = []
    for folder in checkpoint_folders(root):
        with contextlib.suppress(OSError, ValueError):
            manifest = Manifest.model_validate(json.loads((folder / MANIFEST).read_bytes()))
            checkpoints.append(Checkpoint(folder, manifest))
    return checkpoints


def find_checkpoint(path: Path, step: int | None = None, verify: bool = True) -> Checkpoint:
    """The one at `path`, or the newest of the run there, or that run's checkpoint of `step`."""
    found = [path] if (path / MANIFEST).exists() else saved_folders(path / CHECKPOINTS) or saved_folders(path)
    if not found:
        raise InputError(f"there is no complete checkpoint in {path}. Name a run's folder, or one of its checkpoints.")
    if not (wanted := [folder for folder in found if step is None or folder.name == folder_for(path, step).name]):
        raise InputError(f"{path} has no checkpoint of update {step}. It has: {', '.join(f.name for f in found)}.")
    checkpoint = read_checkpoint(wanted[-1])
    checksums = checkpoint.manifest.checksums
    if verify and (name := first_mismatch(checkpoint.folder, checksums, checksums)):
        raise altered(checkpoint.folder, name)
    return checkpoint


def begin(folder: Path, manifest: Manifest) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Of a folder that is not ours, nothing may be overwritten.
    if taken := [name for name in (MANIFEST, *manifest.files) if (folder / name).exists()]:
        raise FileExistsError(f"{taken[0]} is there already")
    write_durably(folder / _UNFINISHED, manifest.model_dump_json(indent=1).encode())


def complete(folder: Path, manifest: Manifest) -> None:
    content = json.loads(manifest.model_dump_json())
    write_durably(folder / _DRAFT, json.dumps(content | {"checksum": manifest_checksum(content)}, indent=1).encode())
    (folder / _DRAFT).replace(folder / _UNFINISHED)
    (folder / _UNFINISHED).rename(folder / MANIFEST)
    for path in (folder, folder.parent):
        # Not every file system can sync a folder.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            os.fsync(descriptor)


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_durably(path: Path, content: bytes) -> None:
    with durable(path) as file:
        file.write(content)


def delete_unfinished(root: Path) -> None:
    delete(root, checkpoint_folders(root, complete=False))


def delete(root: Path, folders: Iterable[Path]) -> None:
    """Delete these checkpoints of `root`, unless the user has linked to them."""
    # A link, such as `best`, was made by the user, and so was the choice to keep what it points at.
    linked = {os.path.realpath(path) for path in (*root.glob("*"), *root.parent.glob("*")) if path.is_symlink()}
    for folder in folders:
        if os.path.realpath(folder) not in linked:
            _delete(folder)


def _delete(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        (folder / MANIFEST).rename(folder / _UNFINISHED)
    try:
        # torch writes its metadata under a temporary name first.
        names = [*map(str, json.loads((folder / _UNFINISHED).read_bytes())["files"]), ".metadata.tmp", _DRAFT]
    except (ValueError, KeyError, TypeError):
        names = []  # The manifest is written first, so if it is torn, nothing else was.
    files = [folder / name for name in names if (folder / name).resolve().is_relative_to(folder.resolve())]
    for file in (*files, folder / _UNFINISHED):
        file.unlink(missing_ok=True)
    parents = {parent for file in files for parent in file.parents if parent.is_relative_to(folder)}
    for parent in sorted(parents | {folder}, reverse=True):
        with contextlib.suppress(OSError):
            parent.rmdir()
