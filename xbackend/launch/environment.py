"""The workers' environment: the backend's variables, the job's own, and the shell's, in one order of precedence."""

import os
from collections.abc import Mapping
from dataclasses import replace

from xbackend.job.engine_spec import engine_spec
from xbackend.job.schema import Job
from xbackend.job.variables import is_platform_variable
from xbackend.secrets import UNRECORDED_NAMES
from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.intents import Intents

#: A job's value goes before what is there, such as CANN's own folders.
SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


def job_request(job: Job) -> Request:
    ordered_launches = engine_spec(job.parallel.engine).needs_ordered_launches(job)
    return Request(job.backend, job.env, ordered_launches, transient_state=job.parallel.zero > 1)


def plan_environment(spec: BackendSpec, request: Request) -> Environment:
    """The backend's variables, with the given ones over them."""
    environment = spec.environment(request)
    if request.intents.threads:
        environment.set("OMP_NUM_THREADS", request.intents.threads)
    for name, value in request.given.items():
        if environment.variables.get(name, value) != value:
            environment.notes.append(f"[env] sets {name}={value} in place of {environment.variables[name]}")
        environment.variables[name] = value
    environment.unset = [name for name in environment.unset if name not in request.given]
    return environment


def apply_environment(spec: BackendSpec, request: Request, rendered: Request | None = None) -> list[str]:
    """Set this process's variables, and return the notes. The job beats the shell, except with a default value.

    A script has exported what was `rendered`, or the user's edits of it, so there only what has changed since is set.
    """
    environment = plan_environment(spec, request)
    unrecorded = [name for name, value in request.given.items() if not is_platform_variable(name, value)]
    os.environ[UNRECORDED_NAMES] = " ".join(unrecorded)
    if rendered is not None:
        exported = plan_environment(spec, rendered)
        for name in exported.variables | environment.variables:
            if exported.variables.get(name) != environment.variables.get(name):
                os.environ.pop(name, None)
        os.environ.update(environment.variables | dict(os.environ))
        return [text for text in environment.notes if text not in exported.notes]
    defaults: Mapping[str, str] = spec.environment(replace(request, intents=Intents(), given={})).variables
    for name in environment.unset:
        if os.environ.pop(name, None) is not None:
            environment.notes.append(f"dropped the shell's {name}, which {spec.name} cannot take with this job's")
    for name, value in environment.variables.items():
        inherited = os.environ.setdefault(name, value)
        if inherited == value:
            continue
        if name in SEARCH_PATHS:
            os.environ[name] = os.pathsep.join(filter(None, (value, inherited)))
        elif defaults.get(name) == value and name not in request.given:
            environment.notes.append(f"kept the shell's {name}={inherited} in place of the default {value}")
        elif name in unrecorded:
            os.environ[name] = value
            environment.notes.append(f"the job sets {name} in place of the shell's value")
        else:
            os.environ[name] = value
            environment.notes.append(f"the job sets {name}={value} in place of the shell's {inherited}")
    return environment.notes
