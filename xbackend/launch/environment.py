"""Compute and set the environment variables of a job's workers.

The platform's `BackendSpec` translates the job's vendor-neutral `[backend]` table to its own variables. When sources
disagree, the order of precedence is:

1. The job's `[env]`.
2. The variables that the backend derives from `[backend]`.
3. The variables that are inherited from the shell.
4. The backend's defaults.

A launch script from `xb render` exports the variables itself, so under such a script only later changes are applied.
"""

import os
from collections.abc import Iterable
from dataclasses import replace

from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import JobFile
from xbackend.job.schema import Job
from xbackend.job.variables import is_platform_variable
from xbackend.messages import note
from xbackend.secrets import UNRECORDED_NAMES
from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.intents import Intents

#: The job's value is prepended to these variables, so that the existing entries, such as a vendor's folders, stay.
SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


def job_request(job: Job) -> Request:
    """Collect the settings of a job that its platform's variables depend on. `parallel.engine` must be set."""
    return Request(
        intents=job.backend,
        job_env=job.env,
        ordered_launches=engine_spec(job.parallel.engine).needs_ordered_launches(job),
        transient_state=job.parallel.zero > 1,
    )


def plan_environment(spec: BackendSpec, request: Request) -> Environment:
    """Return the backend's variables, overridden by the job's `[env]`. This does not change `os.environ`."""
    environment = spec.environment(request)
    if request.intents.threads:
        environment.set("OMP_NUM_THREADS", request.intents.threads)

    for name, value in request.job_env.items():
        backend_value = environment.variables.get(name, value)
        if backend_value != value:
            environment.notes.append(f"[env] sets {name}={value} in place of {backend_value}")
        environment.variables[name] = value

    environment.unset = [name for name in environment.unset if name not in request.job_env]
    return environment


def apply_job_variables(file: JobFile) -> None:
    """Set the variables of `[env]` that are not platform settings, such as HF_HOME, before the model is looked up.

    Platform settings must wait for `apply_environment`, because they depend on the layout, which depends on the model.
    Under a rendered script, only the variables that a `--set` has changed are set.
    """
    custom_variables = {name: value for name, value in file.job.env.items() if not is_platform_variable(name, value)}
    _mark_as_secret(custom_variables)

    for name, value in custom_variables.items():
        if file.script_job is None:
            text = _set_variable(name, value, may_show_values=False)
            if text:
                note(text)
        elif file.script_job.env.get(name) != value:
            _replace_exported_value(name, old=file.script_job.env.get(name), new=value)


def export_job_variables(job: Job) -> None:
    """Set every variable of the job's `[env]` in this process, without printing notes."""
    for name, value in job.env.items():
        _set_variable(name, value, may_show_values=False)


def apply_environment(spec: BackendSpec, request: Request, rendered: Request | None = None) -> list[str]:
    """Update `os.environ` for `request`, in the order of precedence that the module's docstring gives.

    If a rendered script started this process, `rendered` is the request that the script was rendered from, and only the
    differences from it are applied. Returns notes for the user on the values that were replaced, kept or dropped.
    """
    environment = plan_environment(spec, request)
    custom_names = [name for name, value in request.job_env.items() if not is_platform_variable(name, value)]
    _mark_as_secret(custom_names)

    if rendered is not None:
        return _apply_changes_since(plan_environment(spec, rendered), environment)

    notes = list(environment.notes)
    for name in environment.unset:
        if os.environ.pop(name, None) is not None:
            notes.append(f"dropped the shell's {name}, which conflicts with this job's settings on {spec.name}")

    defaults = spec.environment(replace(request, intents=Intents(), job_env={})).variables
    for name, value in environment.variables.items():
        inherited = os.environ.get(name, value)
        is_only_a_default = defaults.get(name) == value and name not in request.job_env
        if inherited != value and is_only_a_default and name not in SEARCH_PATHS:
            notes.append(f"kept the shell's {name}={inherited} in place of the default {value}")
            continue
        text = _set_variable(name, value, may_show_values=name not in custom_names)
        if text:
            notes.append(text)
    return notes


def _mark_as_secret(names: Iterable[str]) -> None:
    """Make this process and its children mask the values of these variables in messages, as any could be a secret."""
    os.environ[UNRECORDED_NAMES] = " ".join(names)


def _set_variable(name: str, value: str, *, may_show_values: bool) -> str | None:
    """Set the variable `name` to `value`, or prepend `value` if the variable is one of `SEARCH_PATHS`.

    Returns a note if a different inherited value was replaced, and otherwise None.
    """
    inherited = os.environ.setdefault(name, value)
    if inherited == value:
        return None

    if name in SEARCH_PATHS:
        if not inherited.startswith(value + os.pathsep):
            os.environ[name] = os.pathsep.join(part for part in (value, inherited) if part)
        return None

    os.environ[name] = value
    if may_show_values:
        return f"the job sets {name}={value} in place of the shell's {inherited}"
    return f"the job sets {name} in place of the shell's value"


def _apply_changes_since(exported: Environment, wanted: Environment) -> list[str]:
    """Under a rendered script, set only the variables that a `--set` has changed, and return the new notes.

    The script has exported the others, and its user may have edited them there.
    """
    for name in exported.variables | wanted.variables:
        old = exported.variables.get(name)
        new = wanted.variables.get(name)
        if old != new:
            _replace_exported_value(name, old=old, new=new)
        elif new is not None:
            os.environ.setdefault(name, new)
    return [text for text in wanted.notes if text not in exported.notes]


def _replace_exported_value(name: str, *, old: str | None, new: str | None) -> None:
    """Replace the value `old` that a rendered script gave a variable by `new`. None means that the job sets no value.

    In one of `SEARCH_PATHS`, only the job's entries at the front are replaced, and the inherited ones stay.
    """
    current = os.environ.pop(name, "")
    if name in SEARCH_PATHS and current != old:
        inherited = current.removeprefix(old + os.pathsep) if old else current
        if inherited:
            os.environ[name] = inherited
    if new is not None:
        _set_variable(name, new, may_show_values=False)
