"""Optional dependencies, each of which an extra of the package installs."""

import json
import shlex
from importlib import metadata
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

from xbackend.errors import InputError


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Raise InputError unless `module` is installed, without importing it. `needed_by` is a job key or an option."""
    if find_spec(module) is None:
        raise InputError(f"{needed_by} needs {module}, which is not installed. {format_install_advice(extra)}.")


def format_install_advice(extra: str) -> str:
    """Return advice with a pip command that names where this copy came from, since no package index has xbackend."""
    advice = f"Install xbackend's extra {extra}: pip install"

    # pip records in this file where it installed a package from.
    recorded = metadata.distribution("xbackend").read_text("direct_url.json")
    origin = json.loads(recorded or "{}")
    if "url" not in origin:
        return f"{advice} '.[{extra}]' in its checkout"

    if origin.get("dir_info", {}).get("editable"):
        advice += " --editable"
    requirement = _format_requirement(extra, origin["url"], origin.get("vcs_info"))
    return f"{advice} {shlex.quote(requirement)}"


def _format_requirement(extra: str, url: str, vcs_info: dict[str, str] | None) -> str:
    """Return pip's argument for xbackend with the extra, from a repository's commit, a local path or an archive."""
    parts = urlsplit(url)
    if vcs_info:
        # In this form, pip 23 refuses a URL that has no host.
        address = parts._replace(netloc=parts.netloc or "localhost").geturl()
        return f"xbackend[{extra}] @ {vcs_info['vcs']}+{address}@{vcs_info['commit_id']}"
    if parts.scheme == "file":
        return f"{unquote(parts.path)}[{extra}]"
    return f"xbackend[{extra}] @ {url}"
