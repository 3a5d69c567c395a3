"""A run's results: the exports, samples and profiles, each in a folder that is named for its update.

A new run normally moves an earlier run's results away. A result that some job still reads is left in place, and is
listed in `earlier/left-in-place.json`, so that the new run gives its own result of that update another name.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from xbackend.files.atomic import atomic_write
from xbackend.rundir.folder import RunFolder, result_folder

_RESULT_NAME = re.compile(r"step-(?P<step>[0-9]+)(\.[0-9]+)?")
_LEFT_IN_PLACE = "left-in-place.json"


def list_results(folder: RunFolder, *, after_step: int | None = None) -> list[Path]:
    """Return the folders of the run's results: all of them, or those of the updates after `after_step`."""
    results = []
    for root in (folder.exports, folder.samples, folder.profiles):
        for path in root.glob("step-*"):
            name = _RESULT_NAME.fullmatch(path.name)
            if name is None:
                continue
            if after_step is None or int(name["step"]) > after_step:
                results.append(path)
    return results


def find_free_result_number(folder: RunFolder, root: Path, step: int) -> int:
    """Return the number for the folder name of update `step`'s result, such as the 2 in `step-00000003.2`.

    `root` is the run's folder of exports or of samples. The number is 1 unless an earlier run's result has that name.
    """
    taken = read_left_in_place(folder)
    number = 1
    while result_folder(root, step, number) in taken:
        number += 1
    return number


def read_left_in_place(folder: RunFolder) -> set[Path]:
    """Return the results of earlier runs that were left in place and still exist. A damaged list counts as empty."""
    try:
        names = json.loads((folder.earlier / _LEFT_IN_PLACE).read_bytes())
        listed = [folder.path / name for name in names]
    except (OSError, ValueError, TypeError):
        return set()
    return {path for path in listed if path.exists()}


def write_left_in_place(folder: RunFolder, results: Iterable[Path]) -> None:
    """Replace the list of the earlier runs' results that were left in place."""
    names = [str(path.relative_to(folder.path)) for path in results]
    with atomic_write(folder.earlier / _LEFT_IN_PLACE) as draft:
        draft.write_text(json.dumps(sorted(names)), encoding="ascii")
