"""`State`, everything that the shell reader knows at one point of one execution path through a script.

When the result of a condition is unknown, the reader copies the state, follows both branches, and merges the copies.
"""

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final, Literal

from xbackend.dialects.shell.syntax import Node
from xbackend.dialects.shell.values import SymbolicText
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import SourceLocation

#: A command's exit status, or UNKNOWN_STATUS if only running the script would reveal it.
Status = int | None
UNKNOWN_STATUS: Final = None
#: The target of a descriptor that leads out of the script, such as to the terminal.
EXTERNAL_TARGET = "<outside>"
#: The target of a descriptor that may lead to any file or pipe, as after `>&$UNKNOWN`.
UNKNOWN_TARGET = "<anywhere>"
#: The options that are on when bash starts.
DEFAULT_OPTIONS: dict[str, bool | None] = {"braceexpand": True}


@dataclass(frozen=True)
class File:
    """A file that the script wrote, or a pipe."""

    text: SymbolicText
    #: True if `text` may be out of date, for example because a program that is not modelled has run since.
    is_stale: bool = False


@dataclass(frozen=True)
class Folder:
    """A working folder of the script."""

    #: An absolute path, or one relative to the working folder of `xb`.
    path: str = os.curdir
    #: `certain`: the script is in this folder. `presumed`: it probably is, but `cd` may have failed, as when the folder
    #: is not on this machine. `unknown`: it may be anywhere, and `path` is only the last known folder.
    certainty: Literal["certain", "presumed", "unknown"] = "certain"


class DiskChanges(enum.IntEnum):
    """What programs may have done to files, beyond what `State.virtual_files` records.

    Each level includes the lower ones.
    """

    NONE = 0
    NEW_FILES = 1
    #: Two names may lead to one file, so a write to either changes both.
    NEW_LINKS = 2


@dataclass
class State:
    """The variables, options, functions and files on one path through a script."""

    #: The global variables, then those of each running function or command.
    scopes: list[dict[str, Variable]]
    #: The positional parameters, from `$1`.
    arguments: tuple[SymbolicText, ...]
    status: Status = 0
    #: The options of `set` and `shopt`. An absent option is off, and None is unknown.
    options: dict[str, bool | None] = field(default_factory=DEFAULT_OPTIONS.copy)
    #: The possible bodies of each function, one per merged path. None means that a path did not define it.
    functions: dict[str, tuple[Node | None, ...]] = field(default_factory=dict)
    #: The possible trap code for each signal name, one per merged path. Empty code means no trap.
    traps: dict[str, tuple[SymbolicText, ...]] = field(default_factory=dict)
    folder: Folder = field(default_factory=Folder)
    #: The folders that `pushd` has saved, with the newest last. None if the stack is unknown.
    folder_stack: tuple[Folder, ...] | None = ()
    #: The files that the script has written, by absolute path, and the pipes, by `/dev/fd/N`.
    virtual_files: dict[str, File] = field(default_factory=dict)
    #: The absolute paths of the folders that the script has created with `mkdir`.
    created_folders: frozenset[str] = frozenset()
    disk_changes: DiskChanges = DiskChanges.NONE
    #: The value of `BASH_SOURCE` in each file that has been sourced or run, by path.
    source_names: Mapping[str, SymbolicText] = field(default_factory=dict)
    #: The target of each open file descriptor: a key of `virtual_files`, `/dev/null`, EXTERNAL_TARGET or
    #: UNKNOWN_TARGET.
    descriptors: dict[int, str] = field(default_factory=lambda: dict.fromkeys((0, 1, 2), EXTERNAL_TARGET))
    #: How far `getopts` is into a word such as `-abc`.
    getopts_offset: int = 0
    #: Where code ran that the reader could not see, or None. That code may have defined any variable or function.
    unreadable_code_at: SourceLocation | None = None
    #: Where the script changed bash's own rules, as `set -o posix` does, or None. Every later expansion is unknown.
    all_unknown_since: SourceLocation | None = None

    def copy(self) -> "State":
        """Return a state that can be changed without changing this one."""
        return replace(
            self,
            scopes=[dict(scope) for scope in self.scopes],
            options=dict(self.options),
            functions=dict(self.functions),
            traps=dict(self.traps),
            virtual_files=dict(self.virtual_files),
            descriptors=dict(self.descriptors),
        )

    @property
    def size(self) -> int:
        """The number of entries, by which the cost of copying or merging the state is counted."""
        return sum(map(len, self.scopes)) + len(self.functions) + len(self.virtual_files)

    def is_option_on(self, name: str) -> bool | None:
        """Return whether an option of `set` or `shopt` is on, or None if that is unknown."""
        return self.options.get(name, False)

    def option_may_be_on(self, name: str) -> bool:
        """Whether an option is on, or it is unknown whether it is."""
        return self.is_option_on(name) is not False

    def collect_visible_variables(self) -> dict[str, Variable]:
        """Return the innermost variable of each name."""
        visible: dict[str, Variable] = {}
        for scope in self.scopes:
            visible.update(scope)
        return visible

    def absolute_path(self, path: str) -> str:
        """Return the absolute path of a name in the script's working folder."""
        return os.path.abspath(os.path.join(self.folder.path, path))


def to_exit_status(is_true: bool | None) -> Status:
    """Convert a test's result to its exit status: 0 for True, 1 for False, and UNKNOWN_STATUS for None."""
    if is_true is None:
        return UNKNOWN_STATUS
    return 0 if is_true else 1
