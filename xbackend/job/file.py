"""Reading a job from TOML, and writing one back."""

import itertools
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import tomlkit

from xbackend.errors import InputError, suggest
from xbackend.files.documents import parse_toml, read_document
from xbackend.job.credentials import REFUSAL, keys_with_credentials
from xbackend.job.findings import Place
from xbackend.job.limits import job_excesses
from xbackend.job.overrides import apply_override, echo, set_key
from xbackend.job.problems import Locate, validate
from xbackend.job.schema import CHOICES, Job
from xbackend.messages import note
from xbackend.secrets import HIDDEN, masked

DEFAULT_FILE = "xb.toml"
#: A JOB argument that starts with this names a variable that holds the job. Rendered scripts pass theirs so.
FROM_VARIABLE = "env:"
_LONGEST_QUOTE = 200
_MOST_EXCESSES = 20


@dataclass(frozen=True)
class JobFile:
    """A job and where it came from."""

    job: Job
    #: For messages and the default output folder.
    name: str
    #: Where the job's relative paths start.
    root: Path
    is_demo: bool = False
    #: For a job from a rendered script: that job as it stands there, before any option.
    rendered: Job | None = None
    #: Where each key is written. One that an option has set has none.
    places: Mapping[str, Place | None] = field(default_factory=dict)
    #: The keys that an importer states for its trainer, and that the user's own file does not.
    implied: frozenset[str] = frozenset()
    #: The keys that a rendered script states only because its run began with those values.
    kept: frozenset[str] = frozenset()
    #: The job goes on with a run that began in checkpoint format 1, as the model that it began as.
    began_in_format_1: bool = False

    def place_of(self, key: str) -> Place | None:
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key)

    def path(self, text: str) -> Path:
        return self.root / os.path.expanduser(text)

    @property
    def output(self) -> str:
        return self.job.output.dir or f"runs/{self.name}"


def example_names() -> list[str]:
    files = resources.files("xbackend.examples").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def example_text(name: str) -> str:
    name = name.removesuffix(".toml")
    if name not in example_names():
        raise InputError(f"unknown example {name!r}. {suggest(name, example_names())}")
    return resources.files("xbackend.examples").joinpath(f"{name}.toml").read_text(encoding="utf-8")


def open_job(argument: str | None, overrides: Sequence[str] = (), options: Mapping[str, Any] | None = None) -> JobFile:
    """The job that a command's JOB argument names. `options` are keys that flags set, before `--set` does."""
    here = Path.cwd()
    if argument is None and not Path(DEFAULT_FILE).exists():
        note(f"no job given and no ./{DEFAULT_FILE}: using the built-in demo")
        return JobFile(parse_job(example_text("demo"), "the demo", overrides, options), "demo", here, is_demo=True)
    if argument is None:
        note(f"using ./{DEFAULT_FILE}")
    elif argument.startswith(FROM_VARIABLE):
        variable = argument.removeprefix(FROM_VARIABLE)
        if variable not in os.environ:
            raise InputError(f"{argument}: the variable {variable} is not set. Export the job's TOML in it.")
        overrides = [_from_variable(assignment) for assignment in overrides]
        job = parse_job(os.environ[variable], f"${variable}", overrides, options)
        rendered = parse_job(os.environ[variable], f"${variable}")
        kept = frozenset(os.environ.get(f"{variable}_KEPT", "").split()).difference(not_in_file(overrides, {}))
        return JobFile(job, "job", here, rendered=rendered, kept=kept)
    path = Path(argument or DEFAULT_FILE)
    text = _read(path)
    lines = text.split("\n")
    places = {key: Place(str(path), line, lines[line - 1]) for key, line in _key_lines(text).items()}
    root = path.absolute().parent
    job = parse_job(text, str(path), overrides, options, root=root)
    return JobFile(job, path.stem, root, places=places | not_in_file(overrides, options or {}))


def _from_variable(assignment: str) -> str:
    """Launchers log their command lines, so a rendered script passes `--set env.NAME=VALUE` in a variable too."""
    if assignment.startswith(FROM_VARIABLE):
        return os.environ.get(assignment.removeprefix(FROM_VARIABLE), assignment)
    return assignment


def not_in_file(overrides: Sequence[str], options: Mapping[str, Any]) -> dict[str, Place | None]:
    return dict.fromkeys([*options, *(text.partition("=")[0].strip() for text in overrides)])


def _read(path: Path) -> str:
    try:
        return read_document(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a job file; `xb init` writes one.") from None


def parse_job(
    text: str,
    source: str,
    overrides: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    *,
    root: Path = Path(),
) -> Job:
    """`root` is where the job's relative paths start."""
    try:
        tables = parse_toml(text, source)
    except tomllib.TOMLDecodeError as error:
        raise InputError(_syntax_error(text, source, str(error))) from None
    _keep_variables_as_written(tables, text)

    def locate(key: str) -> str:
        lines = _key_lines(text)
        while key and key not in lines:
            key = key.rpartition(".")[0]
        return f"{source}:{lines[key]}" if key else source

    return validate_job(tables, overrides, options or {}, locate, root=root)


def validate_job(
    tables: dict[str, Any],
    overrides: Sequence[str],
    options: Mapping[str, Any],
    in_file: Locate,
    *,
    root: Path = Path(),
) -> Job:
    for key, value in options.items():
        set_key(tables, key, value)
    set_by = {apply_override(tables, assignment): echo(assignment) for assignment in overrides}

    def locate(key: str) -> str:
        for name, option in set_by.items():
            if f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}."):
                return option
        return in_file(key)

    automatic = []
    for key in CHOICES:
        name, _, inner = key.partition(".")
        if isinstance(table := tables.get(name), dict) and table.get(inner) == "auto":
            automatic.append(key)
            del table[inner]
    job = validate(Job, tables, locate)
    excesses = list(itertools.islice(job_excesses(tables), _MOST_EXCESSES))
    if excesses:
        raise InputError("\n".join(f"{locate(excess.key)}: {excess}" for excess in excesses))
    with_credentials = keys_with_credentials(tables, root)
    if with_credentials:
        raise InputError("\n".join(f"{locate(key)}: {key} {REFUSAL}." for key in with_credentials))
    job._automatic = tuple(automatic)
    return job


def _syntax_error(text: str, source: str, message: str) -> str:
    match = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", message)
    if not match:
        return f"{source}: not valid TOML: {message}."
    line = _quoted_line(text, int(match[2]))
    hint = " Text needs quotes, and true and false are lower case." if match[1] == "Invalid value" else ""
    return f"{source}:{match[2]}: not valid TOML: {match[1]} in `{line}`.{hint}"


def _quoted_line(text: str, number: int) -> str:
    """A line that does not parse, as a message may show it. Any value of `[env]` may be a secret."""
    lines = text.split("\n")[:number]
    line = lines[-1].strip()
    headers = [earlier.strip() for earlier in lines if earlier.lstrip().startswith("[")]
    is_in_env = bool(headers) and re.match(r"""\[+\s*["']?env\b""", headers[-1]) is not None
    if (is_in_env and not line.startswith("[")) or re.match(r"(?:env|export)\b", line):
        name = re.match(r"""(?:export +)?[\w."'-]+ *[=:](?=.*[^=]) *""", line)
        line = (name[0] if name else "") + HIDDEN
    return masked(line)[:_LONGEST_QUOTE]


def _keep_variables_as_written(tables: dict[str, Any], text: str) -> None:
    """`X = 1.10` in [env] means the text 1.10, which only the TOML source still has."""
    variables = tables.get("env")
    if not isinstance(variables, dict):
        return
    unquoted = {name: value for name, value in variables.items() if not isinstance(value, str | list | dict)}
    if unquoted:
        written: Any = tomlkit.parse(text)["env"]
        for name, value in unquoted.items():
            variables[name] = str(value).lower() if isinstance(value, bool) else written[name].as_string()


def _key_lines(text: str) -> dict[str, int]:
    """The line of each table and key."""
    lines: dict[str, int] = {}
    table = ""
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[+\s*([\w.-]+)\s*\]", line):
            table = f"{header[1]}."
            lines.setdefault(header[1], number)
        elif assignment := re.match(r"""\s*["']?([\w.-]+)["']?\s*=""", line):
            lines.setdefault(table + assignment[1], number)
    return lines


def dump_job(job: Job, complete: bool = False) -> str:
    """TOML that `parse_job` reads back as `job`: the keys that were stated, or with `complete` every one."""
    document = tomlkit.document()
    for name, values in job.model_dump(exclude_unset=not complete, exclude_none=True).items():
        if name == "data" and len(values.get("path") or ()) == 1 and list(values["path"][0]) == ["path"]:
            values["path"] = values["path"][0]["path"]
        stated = {key: inline(value) for key, value in values.items() if value != {}}
        if stated or name in ("lora", "ema", "export"):
            document[name] = stated
    return tomlkit.dumps(document)


def inline(value: object) -> object:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: inline(item) for key, item in value.items() if item is not None})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(inline, value))
        return array
    return value
