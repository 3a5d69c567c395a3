"""The workers' environment: the backend's variables, the job's own, and the shell's, in one order of precedence.

The job's `[env]` beats what the backend makes of the job's intents, and both beat the shell. Only a backend's default,
which the job did nothing to ask for, gives way to the shell.
"""

import os
from dataclasses import replace

from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import JobFile
from xbackend.job.schema import Job
from xbackend.job.variables import is_platform_variable
from xbackend.messages import note
from xbackend.secrets import UNRECORDED_NAMES
from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.intents import Intents

#: In these variables, a job's value goes in front of what is there already, such as a vendor's own folders.
SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


def job_request(job: Job) -> Request:
    """Return what a job that has an engine asks of its platform."""
    return Request(
        intents=job.backend,
        given=job.env,
        ordered_launches=engine_spec(job.parallel.engine).needs_ordered_launches(job),
        transient_state=job.parallel.zero > 1,
    )


def plan_environment(spec: BackendSpec, request: Request) -> Environment:
    """Return the backend's variables, with the job's `[env]` over them. Nothing is set."""
    environment = spec.environment(request)
    if request.intents.threads:
        environment.set("OMP_NUM_THREADS", request.intents.threads)

    for name, value in request.given.items():
        backends_value = environment.variables.get(name, value)
        if backends_value != value:
            environment.notes.append(f"[env] sets {name}={value} in place of {backends_value}")
        environment.variables[name] = value

    environment.unset = [name for name in environment.unset if name not in request.given]
    return environment


def apply_job_variables(file: JobFile) -> None:
    """Set those variables of `[env]` that are no platform's, such as HF_HOME, before the model is looked up.

    The platform's own must wait for `apply_environment`, since they depend on the layout, which depends on the model.
    """
    own = {name: value for name, value in file.job.env.items() if not is_platform_variable(name, value)}
    os.environ[UNRECORDED_NAMES] = " ".join(own)

    for name, value in own.items():
        if file.rendered is None:
            text = _override(name, value, may_show_values=False)
            if text:
                note(text)
        elif file.rendered.env.get(name) != value:
            os.environ[name] = value


def apply_environment(spec: BackendSpec, request: Request, rendered: Request | None = None) -> list[str]:
    """Set this process's variables for `request`, and return notes on those that replace another value.

    `rendered` is the request that the script which started this process was rendered from, if one did.
    """
    environment = plan_environment(spec, request)
    # Messages and events hide the values of these variables, since any of them could be a secret.
    unrecorded = [name for name, value in request.given.items() if not is_platform_variable(name, value)]
    os.environ[UNRECORDED_NAMES] = " ".join(unrecorded)

    if rendered is not None:
        return _apply_changes_since(plan_environment(spec, rendered), environment)

    notes = list(environment.notes)
    for name in environment.unset:
        if os.environ.pop(name, None) is not None:
            notes.append(f"dropped the shell's {name}, which {spec.name} cannot take with this job's")

    defaults = spec.environment(replace(request, intents=Intents(), given={})).variables
    for name, value in environment.variables.items():
        inherited = os.environ.get(name, value)
        is_only_a_default = defaults.get(name) == value and name not in request.given
        if inherited != value and is_only_a_default and name not in SEARCH_PATHS:
            notes.append(f"kept the shell's {name}={inherited} in place of the default {value}")
            continue
        text = _override(name, value, may_show_values=name not in unrecorded)
        if text:
            notes.append(text)
    return notes


def _override(name: str, value: str, *, may_show_values: bool) -> str | None:
    """Set one variable. Return a note if that replaces another value from the shell."""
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
        if exported.variables.get(name) != wanted.variables.get(name):
            os.environ.pop(name, None)
    for name, value in wanted.variables.items():
        os.environ.setdefault(name, value)
    return [text for text in wanted.notes if text not in exported.notes]
