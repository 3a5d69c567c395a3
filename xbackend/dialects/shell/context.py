"""The parts of the shell reader's state that all execution paths share, and that are never copied or merged."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from xbackend.dialects.shell.limits import Budget
from xbackend.dialects.shell.script import Script
from xbackend.dialects.shell.values import Fragment, SymbolicText

#: The start of the Unicode private-use range from which `Analysis.embed_unknowns` takes its markers.
_FIRST_PRIVATE_CHARACTER = 0x100000
#: Matches code that ends where a flag's value would begin, such as ` --lr ` or ` --lr=`.
_BEFORE_A_VALUE = re.compile(r"\s--[\w-]+(?:=|\s+)['\"]?\Z")
#: How far back _BEFORE_A_VALUE is searched for.
_MAX_FLAG_LENGTH = 100


@dataclass(frozen=True)
class Context:
    """Where in the script the shell is. Unlike the state, this is the same on every path."""

    #: The value of `$0`.
    script_name: SymbolicText
    #: The index in `State.scopes` of the running function's local variables. None outside a function.
    function_scope: int | None = None
    #: True inside a function or a sourced file, where `return` is allowed.
    can_return: bool = False
    #: How many loops enclose this point.
    loop_depth: int = 0
    #: How many of those loops are outside the current subshell.
    loop_depth_at_subshell: int = 0
    #: How deeply functions, sourced files and `eval` are nested.
    depth: int = 0
    in_subshell: bool = False
    #: True where a command's status is tested, as after `if` or before `||`, so that `set -e` does not apply.
    in_condition: bool = False
    in_trap: bool = False
    #: True inside `$(...)`, `<(...)` and `>(...)`, where only Python programs are recorded as commands.
    in_substitution: bool = False
    #: The name of the pipeline's last command, while an earlier one is simulated. Otherwise None.
    piped_into: str | None = None
    #: The words that started this child shell, such as `srun -N2` in `srun -N2 bash -c '...'`.
    wrapper: tuple[SymbolicText, ...] = ()


@dataclass(frozen=True)
class Analysis:
    """The data that all paths share while one script is read: its settings, and the results so far."""

    script: Script
    path: Path
    encoding: str | None
    #: Whether to ignore `exit`, in order to reach the launch in a script that exits for lack of arguments.
    ignores_exits: bool
    #: Whether the script's text contains `PIPESTATUS`. That variable is maintained only if so.
    mentions_pipe_status: bool
    budget: Budget = field(default_factory=Budget)
    used_variables: set[str] = field(default_factory=set)
    exported_functions: set[str] = field(default_factory=set)
    aliases: set[str] = field(default_factory=set)
    #: The fragments that `embed_unknowns` has replaced, by their marker characters.
    embedded: dict[str, Fragment] = field(default_factory=dict)

    def embed_unknowns(self, text: SymbolicText) -> str:
        """Convert partly unknown text to a string that can be parsed as code, as for `eval`.

        Each unknown fragment is replaced with a marker character and saved in `embedded`, from where word expansion
        restores it. Unset variables are dropped, except as a flag's value (`--lr $LR`), where they are worth reporting.
        """
        code = ""
        for fragment in text.fragments:
            if not fragment.unknown_reason and not fragment.is_home_folder:
                code += fragment.text
            elif not fragment.is_unset or _BEFORE_A_VALUE.search(code[-_MAX_FLAG_LENGTH:]):
                self.budget.spend(2, fragment.location)
                character = chr(_FIRST_PRIVATE_CHARACTER + len(self.embedded))
                self.embedded[character] = fragment
                code += character
        return code
