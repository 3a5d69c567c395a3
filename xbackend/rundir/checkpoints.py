"""Find, create, complete and delete checkpoint folders, such as `RUN/checkpoints/step-00000100`.

The manifest, `checkpoint.json`, lists a checkpoint's other files and their checksums. A checkpoint is complete while
its folder has that file. While it is being written or deleted, the manifest is named `checkpoint.json.partial`, which
distinguishes an unfinished checkpoint from a folder that xbackend did not create.

A save calls `begin_checkpoint`, writes the tensor files, and then calls `complete_checkpoint`. Throughout, `root` is a
folder of checkpoints.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from xbackend.errors import InputError
from xbackend.rundir.checksums import compute_manifest_checksum, find_checksum_mismatch
from xbackend.rundir.durable import sync_folder, write_durably
from xbackend.rundir.manifest import MANIFEST, Checkpoint, Manifest, checksum_mismatch_error, read_checkpoint

#: The subfolder of a run's folder that holds its checkpoints.
CHECKPOINTS = "checkpoints"
_STEP_FOLDER = re.compile(r"step-\d{8,}")
_UNFINISHED_MANIFEST = f"{MANIFEST}.partial"
#: The temporary file for the final manifest. Its name is fixed, so that it can be found and deleted after a crash.
_DRAFT_MANIFEST = f"{MANIFEST}.tmp"
#: torch.distributed.checkpoint writes its metadata under this name first.
_DRAFT_METADATA = ".metadata.tmp"


def step_folder(root: Path, step: int) -> Path:
    """Return the folder under `root` that is named for update `step`."""
    return root / f"step-{step:08}"


def _list_step_folders(root: Path) -> list[Path]:
    """Return the entries of `root` that are named for an update, oldest first."""
    folders = [path for path in root.glob("step-*") if _STEP_FOLDER.fullmatch(path.name)]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def _is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def _is_unfinished(folder: Path) -> bool:
    """Return whether a checkpoint was being written or deleted in `folder`."""
    return (folder / _UNFINISHED_MANIFEST).exists() and not _is_complete(folder)


def _has_lost_its_manifest(folder: Path) -> bool:
    """Return whether `folder`, which is not complete, has tensor files although no save or deletion was under way."""
    return any(folder.glob("*.distcp")) and not (folder / _UNFINISHED_MANIFEST).exists()


def list_complete_checkpoints(root: Path) -> list[Path]:
    """Return the folders in `root` that have a final manifest, oldest first."""
    return [folder for folder in _list_step_folders(root) if _is_complete(folder)]


def list_unfinished_checkpoints(root: Path) -> list[Path]:
    """Return the folders in `root` whose save or deletion was interrupted or is in progress, oldest first."""
    return [folder for folder in _list_step_folders(root) if _is_unfinished(folder)]


def list_saved_checkpoints(root: Path) -> list[Path]:
    """Return the checkpoints in `root` that were once complete, oldest first.

    These include checkpoints that have since lost their manifest, as in an interrupted copy.
    """
    return [folder for folder in _list_step_folders(root) if _is_complete(folder) or _has_lost_its_manifest(folder)]


def read_checkpoints(root: Path) -> list[Checkpoint]:
    """Return the complete checkpoints whose manifests can be read, oldest first. No other file is looked at."""
    checkpoints = []
    for folder in list_complete_checkpoints(root):
        with contextlib.suppress(OSError, ValueError):
            content = json.loads((folder / MANIFEST).read_bytes())
            checkpoints.append(Checkpoint(folder, Manifest.model_validate(content)))
    return checkpoints


def find_checkpoint(path: Path, step: int | None = None, *, verify: bool = True) -> Checkpoint:
    """Return the checkpoint that a user means by `path`. Raises InputError if it is missing or damaged.

    `path` is a checkpoint, a run's folder or a folder of checkpoints. Of several, the newest is taken, or the one of
    update `step`. With `verify`, every file is read and compared with its checksum.
    """
    candidates = [path]
    if not _is_complete(path):
        candidates = list_saved_checkpoints(path / CHECKPOINTS) or list_saved_checkpoints(path)
    if not candidates:
        raise InputError(f"there is no complete checkpoint in {path}. Name a run's folder, or one of its checkpoints.")

    chosen = candidates[-1]
    if step is not None:
        by_name = {folder.name: folder for folder in candidates}
        wanted_name = step_folder(path, step).name
        if wanted_name not in by_name:
            raise InputError(f"{path} has no checkpoint of update {step}. It has: {', '.join(by_name)}.")
        chosen = by_name[wanted_name]

    checkpoint = read_checkpoint(chosen)
    if verify:
        checksums = checkpoint.manifest.checksums
        damaged_file = find_checksum_mismatch(checkpoint.folder, checksums, names=checksums.keys())
        if damaged_file:
            raise checksum_mismatch_error(checkpoint.folder, damaged_file)
    return checkpoint


def begin_checkpoint(folder: Path, manifest: Manifest) -> None:
    """Create an unfinished checkpoint in `folder`, whose manifest lists the files that are about to be written.

    Raises FileExistsError if one of those files already exists, since the folder may not be ours.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for name in (MANIFEST, *manifest.files):
        if (folder / name).exists():
            raise FileExistsError(f"{name} already exists")

    write_durably(folder / _UNFINISHED_MANIFEST, manifest.model_dump_json(indent=1, by_alias=True).encode())


def complete_checkpoint(folder: Path, manifest: Manifest) -> None:
    """Write the final manifest, with its own checksum, once every other file of the checkpoint is on disk."""
    content = json.loads(manifest.model_dump_json(by_alias=True))
    content["checksum"] = compute_manifest_checksum(content)
    write_durably(folder / _DRAFT_MANIFEST, json.dumps(content, indent=1).encode())

    # With two renames, the folder has exactly one manifest at every moment.
    (folder / _DRAFT_MANIFEST).replace(folder / _UNFINISHED_MANIFEST)
    (folder / _UNFINISHED_MANIFEST).rename(folder / MANIFEST)

    sync_folder(folder)
    sync_folder(folder.parent)


def delete_unfinished(root: Path) -> None:
    """Delete the checkpoints in `root` whose save or deletion was interrupted."""
    delete_checkpoints(root, list_unfinished_checkpoints(root))


def delete_checkpoints(root: Path, folders: Iterable[Path]) -> None:
    """Delete these checkpoints of `root`, except those that a symbolic link in or beside `root` points at."""
    # Only users make links, such as `best`, and a link shows that they want to keep its target.
    entries = [*root.glob("*"), *root.parent.glob("*")]
    linked = {os.path.realpath(entry) for entry in entries if entry.is_symlink()}

    for folder in folders:
        if os.path.realpath(folder) not in linked:
            _delete_checkpoint(folder)


def _delete_checkpoint(folder: Path) -> None:
    """Delete the files that the manifest lists, and the folders that this leaves empty. The user's own files stay."""
    unfinished_manifest = folder / _UNFINISHED_MANIFEST
    if _is_complete(folder):
        (folder / MANIFEST).rename(unfinished_manifest)

    # The manifest goes last, so that a deletion that is interrupted can be finished later.
    files = _list_files_to_delete(folder)
    for file in files:
        file.unlink(missing_ok=True)
    unfinished_manifest.unlink(missing_ok=True)

    folders = {folder}
    for file in files:
        folders.update(parent for parent in file.parents if parent.is_relative_to(folder))
    for path in sorted(folders, reverse=True):  # This order has each folder before its parent.
        with contextlib.suppress(OSError):
            path.rmdir()


def _list_files_to_delete(folder: Path) -> list[Path]:
    """Return the files that an unfinished checkpoint's manifest lists. Paths outside `folder` are ignored."""
    try:
        content = json.loads((folder / _UNFINISHED_MANIFEST).read_bytes())
        names = [str(name) for name in content["files"]]
    except (ValueError, KeyError, TypeError):
        return []  # The manifest is written first, so if it is incomplete, nothing else was written.

    files = [folder / name for name in (*names, _DRAFT_METADATA, _DRAFT_MANIFEST)]
    return [file for file in files if file.resolve().is_relative_to(folder.resolve())]
