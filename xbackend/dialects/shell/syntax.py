"""The syntax tree of a bash script, which the parser builds and the interpreter walks.

A `Node` is a command, and a `Word` is a list of parts: `"run-$N"` is a `Literal` and a `Parameter`. A part's `quoted`
field says whether it was written inside quotes, and `location` is always the file and line of the source text.
"""

from dataclasses import dataclass, field

from xbackend.job.findings import SourceLocation


@dataclass
class Literal:
    """Characters that stand for themselves."""

    text: str
    location: SourceLocation
    quoted: bool


@dataclass
class Opaque:
    """A part whose value is unknown: a placeholder such as `<your path>`, or syntax that is not modelled."""

    text: str
    location: SourceLocation
    quoted: bool
    is_placeholder: bool = False


@dataclass
class Substitution:
    """`$(...)`, backquotes, `<(...)` or `>(...)`."""

    body: "list[Node]"
    #: As it was written, for messages.
    text: str
    location: SourceLocation
    quoted: bool
    #: `$`, `<` or `>`.
    kind: str = "$"


@dataclass
class Arithmetic:
    """`$((...))` in a word, or `((...))` as a command."""

    expression: "Word"
    location: SourceLocation
    quoted: bool


@dataclass
class Parameter:
    """`$name`, or `${name[index] operator operands}`."""

    name: str
    location: SourceLocation
    quoted: bool
    #: `#` in `${#name}`, `!` in `${!name}` and `${!array[@]}`, and otherwise empty.
    prefix: str = ""
    index: "Word | None" = None
    #: An operator such as `:-`, `##` or `//`, or empty if there is none.
    operator: str = ""
    operands: "list[Word]" = field(default_factory=list)
    is_braced: bool = False


Part = Literal | Opaque | Substitution | Arithmetic | Parameter
Word = list[Part]


def get_unquoted_text(word: Word) -> str | None:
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
    #: The list in `name=(...)`, in which case `value` is empty. None for any other assignment.
    elements: list[Element] | None
    location: SourceLocation


@dataclass
class Redirection:
    """A redirection, such as `2>> log` or `<<END`."""

    #: The text before the operator: a number, `{name}`, or empty for the default descriptor.
    descriptor: str
    operator: str
    #: The word after the operator. For a here-document, its body, which the parser fills in after the line ends.
    target: Word
    location: SourceLocation


@dataclass
class Simple:
    """A simple command: assignments, then words, with redirections anywhere among them."""

    location: SourceLocation
    assignments: list[Assignment] = field(default_factory=list)
    #: The command's name and arguments. After `export`, `declare` and the like, an argument may be an assignment.
    words: list[Word | Assignment] = field(default_factory=list)
    redirections: list[Redirection] = field(default_factory=list)


@dataclass
class Redirected:
    """A compound command with redirections."""

    command: "Node"
    redirections: list[Redirection]
    location: SourceLocation


@dataclass
class Pipeline:
    """Commands that are joined by `|`."""

    commands: "list[Node]"
    is_negated: bool
    #: The `&&` or `||` before this pipeline. Empty for the first pipeline of a chain.
    operator: str
    location: SourceLocation
    is_timed: bool = False


@dataclass
class Chain:
    """Pipelines that are joined by `&&` and `||`."""

    pipelines: list[Pipeline]
    location: SourceLocation
    in_background: bool = False


@dataclass
class If:
    """`if condition; then body; else otherwise; fi`"""

    condition: "list[Node]"
    body: "list[Node]"
    #: The commands after `else`. An `elif` is stored here as a single nested `If`.
    otherwise: "list[Node]"
    location: SourceLocation


@dataclass
class CaseArm:
    """One `pattern | pattern) body ;;` of a `case`."""

    patterns: list[Word]
    body: "list[Node]"
    #: `;;`, `;&` or `;;&`.
    terminator: str


@dataclass
class Case:
    """`case subject in arms esac`"""

    subject: Word
    arms: list[CaseArm]
    location: SourceLocation


@dataclass
class For:
    """`for name in items; do body; done`"""

    name: str
    items: list[Word]
    body: "list[Node]"
    location: SourceLocation


@dataclass
class While:
    """`while`, `until`, or a `for` in the style of C."""

    condition: "list[Node]"
    body: "list[Node]"
    location: SourceLocation
    until: bool = False
    #: The first and the last clause of `for ((start; condition; step))`.
    start: Arithmetic | None = None
    step: Arithmetic | None = None


@dataclass
class Group:
    """Commands in braces, or in parentheses as a subshell."""

    body: "list[Node]"
    location: SourceLocation
    is_subshell: bool = False


@dataclass
class Function:
    """The definition of a function, `name() body`."""

    name: str
    body: "Node"
    location: SourceLocation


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
    location: SourceLocation


@dataclass
class Unparsed:
    """A line that could not be parsed."""

    text: str
    location: SourceLocation
    #: Whether the line seems to open a block, so that the following lines may be conditional or repeated.
    opens_block: bool


Node = Simple | Redirected | Chain | If | Case | For | While | Group | Function | Test | Arithmetic | Unparsed
