"""Keep track of the ids of the W&B runs that one training run has logged to.

A W&B run's history is append-only. So if training resumes from a checkpoint and repeats updates that W&B already has,
it logs to a successor, which is a new W&B run with an id such as `ID-again-3f9a1c`.
"""

import os
import secrets
from pathlib import Path
from typing import TextIO

#: The last update of an empty W&B run. It is below 0, because step 0 holds what was measured before training.
NO_STEP = -1


class WandbRunIds:
    """The ids of the W&B runs that a folder has logged to.

    A file lists the ids, oldest first. Beside it, `ID.step` holds the last update that each W&B run was given.
    """

    def __init__(self, id_file: TextIO, folder: Path) -> None:
        self._id_file = id_file
        self._folder = folder
        id_file.seek(0)
        listed_ids = id_file.read().split()

        #: The id that the user has chosen, or that the folder was given. Its successors add a suffix to it.
        self.original = _choose_original_id(listed_ids)
        self._successor_prefix = f"{self.original}-again-"

        related_ids = []
        for run_id in listed_ids:
            if run_id == self.original or run_id.startswith(self._successor_prefix):
                related_ids.append(run_id)

        #: The id of the W&B run to log to.
        self.current = self.original
        if related_ids:
            self.current = related_ids[-1]
        else:
            self._append(self.original)

    @property
    def step_file(self) -> Path:
        return self._folder / f"{self.current}.step"

    def read_last_step(self) -> int:
        """Return the last update that was logged to the current W&B run, or `NO_STEP` if there was none."""
        if not self.step_file.exists():
            return NO_STEP
        return int(self.step_file.read_bytes() or NO_STEP)

    def begin_successor(self) -> None:
        """Create a successor's id, append it to the file, and make it `current`."""
        successor = self._successor_prefix + secrets.token_hex(3)
        self._append(successor)
        self.current = successor

    def _append(self, run_id: str) -> None:
        print(run_id, file=self._id_file, flush=True)


def _choose_original_id(listed_ids: list[str]) -> str:
    """Return the user's WANDB_RUN_ID, or else the first id that the folder has used, or else a new one."""
    chosen_id = os.environ.get("WANDB_RUN_ID")
    if chosen_id:
        return chosen_id
    if listed_ids:
        return listed_ids[0]
    return secrets.token_hex(6)
