"""Load a job from TOML, and apply the command line to it.

Commands call `open_job`. A job comes from a file, from the built-in demo, or from an environment variable, which is how
a launch script from `xb render` passes its embedded job.

The command line changes keys in two ways, which are applied in this order: `options` are the values of dedicated flags
such as `--devices`, and `overrides` are the `key=value` strings of `--set`.
"""

import itertools
import os
import tomllib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable, parse_toml, read_document
from xbackend.job.credentials import CREDENTIAL_ERROR, find_keys_with_credentials
from xbackend.job.examples import example_text
from xbackend.job.findings import SourceLocation
from xbackend.job.limits import find_limit_violations
from xbackend.job.overrides import apply_override, format_override, set_key
from xbackend.job.problems import Locate, validate
from xbackend.job.schema import PLANNABLE_KEYS, Job
from xbackend.job.toml_source import explain_syntax_error, find_key_lines, restore_env_spelling
from xbackend.messages import note

DEFAULT_FILE = "xb.toml"
#: A JOB argument such as `env:XB_JOB` names an environment variable that contains the job's TOML.
ENV_PREFIX = "env:"
_MAX_REPORTED_VIOLATIONS = 20

#: The values that a command's flags, such as `--devices`, give to dotted keys of the job.
Options = Mapping[str, object]


@dataclass(frozen=True)
class JobFile:
    """A validated job, together with information about where it was loaded from."""

    job: Job
    #: The job's name in messages, and in its default output folder.
    name: str
    #: The folder where the job's relative paths start.
    root: Path
    is_demo: bool = False
    #: If a script from `xb render` passed the job: that job before options and overrides. Otherwise None.
    script_job: Job | None = None
    #: The file and line of each dotted key. A key that was set on the command line maps to None.
    key_locations: Mapping[str, SourceLocation | None] = field(default_factory=dict)
    #: For an imported script, the keys that the importer sets to match the other trainer, and that the script does not
    #: set itself.
    importer_default_keys: frozenset[str] = frozenset()
    #: For a script from `xb render`, the keys that it sets only to preserve the defaults that its run started with.
    inherited_default_keys: frozenset[str] = frozenset()
    #: Whether the job resumes a run that an earlier release started, in checkpoint format 1. The model's files are then
    #: interpreted as that release did, so that the run continues with the same model.
    began_in_format_1: bool = False

    def find_key_location(self, key: str) -> SourceLocation | None:
        """Return the file and line of a dotted key, or of its nearest enclosing table. Return None if it has none."""
        return self.key_locations.get(_nearest_known_key(key, self.key_locations))

    def path(self, text: str) -> Path:
        """Resolve a path from the job against `root`, and expand a leading `~`."""
        return self.root / os.path.expanduser(text)

    @property
    def output(self) -> str:
        """The run's folder: `output.dir`, or else `runs/NAME`. Pass it to `path` to resolve it."""
        return self.job.output.dir or f"runs/{self.name}"


def _nearest_known_key(key: str, known: Container[str]) -> str:
    """Return the longest prefix of a dotted key that is in `known`, such as `a.b` for `a.b.c`, or else ""."""
    while key and key not in known:
        key = key.rpartition(".")[0]
    return key


def open_job(argument: str | None, overrides: Sequence[str] = (), options: Options | None = None) -> JobFile:
    """Load the job that a command's JOB argument names. Without one, that is ./xb.toml, or else the demo.

    `options` are applied first, and then the `overrides`, each of which is the `key=value` of a `--set`.
    """
    options = options or {}
    if argument is None:
        if not Path(DEFAULT_FILE).exists():
            return _open_demo(overrides, options)
        note(f"using ./{DEFAULT_FILE}")
    elif argument.startswith(ENV_PREFIX):
        return _open_variable(argument.removeprefix(ENV_PREFIX), overrides, options)
    return _open_file(Path(argument or DEFAULT_FILE), overrides, options)


def _open_demo(overrides: Sequence[str], options: Options) -> JobFile:
    note(f"no job given and no ./{DEFAULT_FILE}: using the built-in demo")
    job = parse_job(example_text("demo"), "the demo", overrides, options)
    return JobFile(job, name="demo", root=Path.cwd(), is_demo=True)


def _open_variable(variable: str, overrides: Sequence[str], options: Options) -> JobFile:
    """Load the job whose TOML a rendered script has exported in the environment variable `variable`.

    A second variable, with the suffix `_KEPT`, lists `JobFile.inherited_default_keys`, separated by spaces.
    """
    if variable not in os.environ:
        raise InputError(f"{ENV_PREFIX}{variable}: the variable {variable} is not set. Export the job's TOML in it.")
    text = os.environ[variable]
    source = f"${variable}"

    overrides = [_expand_override(assignment) for assignment in overrides]
    job = parse_job(text, source, overrides, options)
    script_job = parse_job(text, source)

    kept_by_script = frozenset(os.environ.get(f"{variable}_KEPT", "").split())
    inherited_default_keys = kept_by_script.difference(command_line_key_locations(overrides, {}))
    return JobFile(
        job, name="job", root=Path.cwd(), script_job=script_job, inherited_default_keys=inherited_default_keys
    )


def _expand_override(assignment: str) -> str:
    """Replace `env:NAME` by the assignment in that variable.

    Launchers log their command lines, so a rendered script passes `--set env.NAME=VALUE` in a variable too.
    """
    if assignment.startswith(ENV_PREFIX):
        return os.environ.get(assignment.removeprefix(ENV_PREFIX), assignment)
    return assignment


def _open_file(path: Path, overrides: Sequence[str], options: Options) -> JobFile:
    """Load a job file, and record the line of each of its keys for later messages."""
    try:
        text = read_document(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a job file; `xb init` writes one.") from None
    root = path.absolute().parent
    job = parse_job(text, str(path), overrides, options, root=root)

    lines = text.split("\n")
    key_locations: dict[str, SourceLocation | None] = {}
    for key, number in find_key_lines(text).items():
        key_locations[key] = SourceLocation(str(path), number, source=lines[number - 1])
    key_locations.update(command_line_key_locations(overrides, options))
    return JobFile(job, name=path.stem, root=root, key_locations=key_locations)


def command_line_key_locations(overrides: Sequence[str], options: Options) -> dict[str, SourceLocation | None]:
    """Return the entries of `JobFile.key_locations` for the keys that the command line sets. Each maps to None."""
    overridden_keys = [assignment.partition("=")[0].strip() for assignment in overrides]
    return dict.fromkeys([*options, *overridden_keys])


def parse_job(
    text: str, source: str, overrides: Sequence[str] = (), options: Options | None = None, *, root: Path = Path()
) -> Job:
    """Build a job from TOML. `source` names the text in messages, and `root` is where its relative paths start."""
    try:
        tables = parse_toml(text, source)
    except tomllib.TOMLDecodeError as error:
        raise InputError(explain_syntax_error(text, source, error)) from None
    restore_env_spelling(tables, text)

    def locate(key: str) -> str:
        lines = find_key_lines(text)
        written_key = _nearest_known_key(key, lines)
        if written_key:
            return f"{source}:{lines[written_key]}"
        return source

    return validate_job(tables, overrides, options or {}, locate, root=root)


def validate_job(
    tables: DocumentTable, overrides: Sequence[str], options: Options, locate_in_file: Locate, *, root: Path = Path()
) -> Job:
    """Apply `options` and then `overrides` to `tables` in place, and build the job from the result.

    `locate_in_file` returns the location of a dotted key for error messages, such as "job.toml:3". An error in an
    overridden key quotes the `--set` instead. Raises InputError if the job violates the schema, exceeds a numeric
    limit, or has a credential in a path.
    """
    for key, value in options.items():
        set_key(tables, key, value)
    override_by_key = {}
    for assignment in overrides:
        key = apply_override(tables, assignment)
        override_by_key[key] = format_override(assignment)

    def locate(key: str) -> str:
        for overridden_key, override in override_by_key.items():
            if _keys_overlap(key, overridden_key):
                return override
        return locate_in_file(key)

    auto_keys = _pop_auto_keys(tables)
    job = validate(Job, tables, locate)
    _require_limits(tables, locate)
    _refuse_credentials(tables, root, locate)
    job._auto_keys = auto_keys
    return job


def _keys_overlap(first_key: str, second_key: str) -> bool:
    """Return whether two dotted keys are the same, or one is a table around the other."""
    first = f"{first_key}."
    second = f"{second_key}."
    return first.startswith(second) or second.startswith(first)


def _pop_auto_keys(tables: DocumentTable) -> tuple[str, ...]:
    """Delete the keys whose value is "auto" from `tables`, and return their names for the planner to choose."""
    auto_keys = []
    for key in PLANNABLE_KEYS:
        table_name, _, name = key.partition(".")
        table = tables.get(table_name)
        if isinstance(table, dict) and table.get(name) == "auto":
            auto_keys.append(key)
            del table[name]
    return tuple(auto_keys)


def _require_limits(tables: DocumentTable, locate: Locate) -> None:
    """Raise InputError if a number in the job exceeds its limit in `job.limits`."""
    violations = itertools.islice(find_limit_violations(tables), _MAX_REPORTED_VIOLATIONS)
    messages = [f"{locate(violation.key)}: {violation}" for violation in violations]
    if messages:
        raise InputError("\n".join(messages))


def _refuse_credentials(tables: DocumentTable, root: Path, locate: Locate) -> None:
    """Raise InputError if a path or name in the job contains an access token or a login."""
    messages = [f"{locate(key)}: {key} {CREDENTIAL_ERROR}." for key in find_keys_with_credentials(tables, root)]
    if messages:
        raise InputError("\n".join(messages))
