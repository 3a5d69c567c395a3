"""Load the Jinja templates from which `xb render` generates launch scripts, and define their quoting filters.

The filters `quote`, `comment`, `yaml` and `unexpanded` escape text from the job for bash, a comment, YAML and a
Kubernetes command, so that it is never executed.
"""

import contextlib
import json
import re
import traceback
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path

import jinja2

from xbackend.errors import InputError
from xbackend.files.documents import read_document
from xbackend.job.findings import replace_control_characters

#: `xbackend/NAME` always means the built-in template, so that a user's template of the same name can extend it.
_BUILT_IN_PREFIX = "xbackend"
_LAUNCHER_TEMPLATE = re.compile(r"launchers/(?P<name>[\w-]+)\.j2")

#: Text that bash takes literally without any quotes.
_PLAIN_WORD = re.compile(r"[\w%+=:./-]+", re.ASCII)
#: A single quote, and the characters that would look expandable inside single quotes.
_UNFIT_FOR_SINGLE_QUOTES = re.compile(r"['$`\\~]")


class _FolderLoader(jinja2.FileSystemLoader):
    """Loads templates from one folder, with the same encoding detection as for job files."""

    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        """Return what Jinja asks of a loader: the text, its file, and a check that the text is still up to date."""
        path = Path(self.searchpath[0], *jinja2.loaders.split_template_path(template))
        if not path.is_file():
            raise jinja2.TemplateNotFound(template)
        return read_document(path), str(path), lambda: True


def open_templates(user_folder: Path | None, platform_folder: Path | None = None) -> jinja2.Environment:
    """Return a Jinja environment that searches `user_folder`, then `platform_folder`, then the built-in templates."""
    if user_folder and not user_folder.is_dir():
        raise InputError(f"--templates: there is no folder {user_folder}.")

    built_in = jinja2.FileSystemLoader(str(resources.files("xbackend.templates")))
    loaders: list[jinja2.BaseLoader] = [_FolderLoader(path) for path in (user_folder, platform_folder) if path]
    loaders.append(built_in)
    loaders.append(jinja2.PrefixLoader({_BUILT_IN_PREFIX: built_in}))

    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(
        quote=_quote_for_bash,
        comment=replace_control_characters,
        yaml=_quote_for_yaml,
        unexpanded=_escape_for_kubernetes,
    )
    return templates


def launcher_names(templates: jinja2.Environment) -> list[str]:
    """Return the NAME of each template `launchers/NAME.j2`."""
    names = []
    for template in templates.list_templates():
        match = _LAUNCHER_TEMPLATE.fullmatch(template)
        if match:
            names.append(match["name"])
    return names


@contextlib.contextmanager
def template_errors_as_input_errors(folder: Path | None) -> Iterator[None]:
    """Turn an exception in the block into an InputError that names the template and its line.

    `folder` holds the user's templates. Without one, the fault cannot be the user's, and the exception is left alone.
    """
    try:
        yield
    except Exception as error:  # A template can raise whatever its expressions do.
        if folder is None or isinstance(error, InputError):
            raise

        location = _innermost_template_line(error) or folder
        if isinstance(error, RecursionError):
            raise InputError(
                f'{location}: the template extends itself. Name a built-in one like "{_BUILT_IN_PREFIX}/base.sh.j2".'
            ) from None
        raise InputError(f"{location}: {type(error).__name__}: {error}") from None


def _innermost_template_line(error: Exception) -> str | None:
    """Return the `file:line` of the template in which `error` was raised, if its traceback has one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.endswith(".j2"):
            return f"{frame.filename}:{frame.lineno}"
    return None


def _quote_for_bash(value: object) -> str:
    """Quote `value` as one literal bash word. Plain text stays bare, and other text gets '...' or $'...'."""
    text = str(value)
    if _PLAIN_WORD.fullmatch(text):
        return text
    if text.isascii() and text.isprintable() and not _UNFIT_FOR_SINGLE_QUOTES.search(text):
        return f"'{text}'"

    # In $'...', escapes keep line breaks and control characters out of the script.
    escaped = ""
    for byte in text.encode("utf-8", "surrogateescape"):
        character = chr(byte)
        if character.isascii() and character.isprintable() and character not in "'\\":
            escaped += character
        else:
            escaped += f"\\x{byte:02x}"
    return f"$'{escaped}'"


def _quote_for_yaml(text: str, indent: int = 0) -> str:
    """Return a YAML scalar for `text`: a block that is indented by `indent` if one can hold it, or else a string."""
    lines = text.split("\n")
    fits_a_block = text.endswith("\n") and all(line.isprintable() for line in lines)
    if indent and fits_a_block:
        return _yaml_block(lines[:-1], indent)

    escaped = ""
    for character in text:
        if character.isascii():
            escaped += json.dumps(character)[1:-1]  # YAML has all of JSON's escapes for ASCII.
        else:
            escaped += f"\\U{ord(character):08x}"
    return f'"{escaped}"'


def _yaml_block(lines: list[str], indent: int) -> str:
    """Return a literal block scalar of these lines. Empty lines get no trailing spaces."""
    block = ["|"]
    for line in lines:
        if line:
            line = " " * indent + line
        block.append(line)
    return "\n".join(block)


def _escape_for_kubernetes(command: str) -> str:
    """Double each `$` that Kubernetes would act on: it expands `$(NAME)` in a command, and turns `$$` into `$`."""
    return re.sub(r"\$(?=[$(])", "$$", command)
