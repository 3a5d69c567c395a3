"""The tree that a script is parsed into."""

from dataclasses import dataclass, field

from xbackend.job.findings import Place


@dataclass
class Literal:
    """Characters that stand for themselves."""

    text: str
    place: Place
    quoted: bool


@dataclass
class Opaque:
    """A placeholder such as `<your path>`, or a part of a word that is not modelled."""

    text: str
    place: Place
    quoted: bool
    is_placeholder: bool = False


@dataclass
class Substitution:
    """`$(...)`, backquotes, `<(...)` or `>(...)`."""

    body: "list[Node]"
    #: As it was written, for messages.
    text: str
    place: Place
    quoted: bool
    #: `$`, `<` or `>`.
    kind: str = "$"


@dataclass
class Arithmetic:
    """`$((...))` in a word, or `((...))` as a command."""

    expression: "Word"
    place: Place
    quoted: bool


@dataclass
class Parameter:
    """`$name`, or `${name[index] operator operands}`."""

    name: str
    place: Place
    quoted: bool
    #: `#` for its length, `!` for its keys or for the variable that it names.
    prefix: str = ""
    index: "Word | None" = None
    operator: str = ""
    operands: "list[Word]" = field(default_factory=list)
    is_braced: bool = False


Part = Literal | Opaque | Substitution | Arithmetic | Parameter
Word = list[Part]


def unquoted_text(word: Word) -> str | None:
    """Return a word's text if it is written without quotes or expansions, as a keyword must be."""
    texts = [part.text for part in word if isinstance(part, Literal) and not part.quoted]
    return "".join(texts) if len(texts) == len(word) else None


@dataclass
class Element:
    """A word of an array's list, or `[key]=word`."""

    value: Word
    key: Word | None = None
    appends: bool = False


@dataclass
class Assignment:
    """`name=value`, `name[index]+=value` or `name=(elements)`."""

    name: str
    index: Word | None
    appends: bool
    value: Word
    #: In place of `value`, for an array.
    elements: list[Element] | None
    place: Place


@dataclass
class Redirection:
    #: As written before the operator: nothing, a number or `{name}`.
    descriptor: str
    operator: str
    #: For a here-document, its body, which is filled in at the end of the line.
    target: Word
    place: Place


@dataclass
class Simple:
    """A simple command: assignments, then words, with redirections anywhere among them."""

    place: Place
    assignments: list[Assignment] = field(default_factory=list)
    #: A declaration's arguments may be assignments.
    words: list[Word | Assignment] = field(default_factory=list)
    redirections: list[Redirection] = field(default_factory=list)


@dataclass
class Redirected:
    """A compound command with redirections."""

    command: "Node"
    redirections: list[Redirection]
    place: Place


@dataclass
class Pipeline:
    """Commands that are joined by `|`."""

    commands: "list[Node]"
    is_negated: bool
    #: The `&&` or `||` that joins it to the pipeline before, or nothing.
    joint: str
    place: Place
    is_timed: bool = False


@dataclass
class Chain:
    """Pipelines that are joined by `&&` and `||`."""

    pipelines: list[Pipeline]
    place: Place
    in_background: bool = False


@dataclass
class If:
    condition: "list[Node]"
    body: "list[Node]"
    #: An `elif` is an `If` here.
    otherwise: "list[Node]"
    place: Place


@dataclass
class CaseArm:
    patterns: list[Word]
    body: "list[Node]"
    #: `;;`, `;&` or `;;&`.
    ending: str


@dataclass
class Case:
    subject: Word
    arms: list[CaseArm]
    place: Place


@dataclass
class For:
    name: str
    items: list[Word]
    body: "list[Node]"
    place: Place


@dataclass
class While:
    """`while`, `until`, or a `for` in the style of C."""

    condition: "list[Node]"
    body: "list[Node]"
    place: Place
    until: bool = False
    #: What a C-style `for` does before the first round, and after each.
    start: Arithmetic | None = None
    step: Arithmetic | None = None


@dataclass
class Group:
    """Commands in braces, or in parentheses as a subshell."""

    body: "list[Node]"
    place: Place
    is_subshell: bool = False


@dataclass
class Function:
    name: str
    body: "Node"
    place: Place


@dataclass
class Comparison:
    """A test in `[[`, with one operand or two."""

    operator: str
    operands: list[Word]


@dataclass
class Logic:
    """`!`, `&&` or `||` in `[[`."""

    operator: str
    operands: "list[Comparison | Logic]"


@dataclass
class Test:
    """`[[ ... ]]`"""

    condition: Comparison | Logic
    place: Place


@dataclass
class Unparsed:
    """A line that could not be parsed."""

    text: str
    place: Place
    #: If the line opens a block, the lines after it may not run as they stand.
    opens_block: bool


Node = Simple | Redirected | Chain | If | Case | For | While | Group | Function | Test | Arithmetic | Unparsed
