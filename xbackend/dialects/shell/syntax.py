"""The tree that a script is parsed into."""

from dataclasses import dataclass, field

from xbackend.findings import Place


@dataclass
class Literal:
    text: str
    place: Place
    quoted: bool


@dataclass
class Opaque:
    """A command's output, or a placeholder."""

    text: str
    place: Place
    quoted: bool
    is_placeholder: bool = False


@dataclass
class Arithmetic:
    expression: "Word"
    place: Place
    quoted: bool


@dataclass
class Parameter:
    name: str
    place: Place
    quoted: bool
    #: `#` for its length, `!` for its keys or for the variable that it names.
    prefix: str = ""
    index: "Word | None" = None
    operator: str = ""
    operands: "list[Word]" = field(default_factory=list)


Word = list[Literal | Opaque | Arithmetic | Parameter]


def bare(word: Word) -> str | None:
    """Its text, if it is written without quotes or expansions, as a keyword must be."""
    texts = [part.text for part in word if isinstance(part, Literal) and not part.quoted]
    return "".join(texts) if len(texts) == len(word) else None


@dataclass
class Assignment:
    name: str
    index: Word | None
    appends: bool
    value: Word
    #: In place of `value`, for an array.
    elements: list[Word] | None
    place: Place


@dataclass
class Simple:
    place: Place
    assignments: list[Assignment] = field(default_factory=list)
    #: A declaration's arguments may be assignments.
    words: list[Word | Assignment] = field(default_factory=list)
    #: A here-document or here-string. It is filled in at the end of the line.
    given: Word | None = None
    #: The file that its output replaces.
    output: Word | None = None


@dataclass
class Chain:
    """Pipelines, each after the `&&` or `||` that joins it to the one before, and whether it is negated."""

    links: "list[tuple[str, bool, list[Node]]]"


@dataclass
class Branches:
    """`if`. The last condition of one with an `else` is empty."""

    arms: "list[tuple[list[Node], list[Node]]]"
    place: Place


@dataclass
class Case:
    subject: Word
    arms: "list[tuple[list[Word], list[Node]]]"
    place: Place


@dataclass
class For:
    name: str
    items: list[Word]
    body: "list[Node]"
    place: Place


@dataclass
class While:
    condition: "list[Node]"
    body: "list[Node]"
    place: Place
    until: bool = False
    #: What a C-style `for` does after each round.
    step: "list[Node]" = field(default_factory=list)


@dataclass
class Group:
    body: "list[Node]"
    place: Place
    is_subshell: bool = False


@dataclass
class Function:
    name: str
    body: "Node"


@dataclass
class Test:
    """`[[ ... ]]`"""

    words: list[Word]
    place: Place


Node = Simple | Chain | Branches | Case | For | While | Group | Function | Test | Arithmetic
