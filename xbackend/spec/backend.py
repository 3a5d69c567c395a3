"""The torch-free half of a backend: detection, and the variables that a job's intents become."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from xbackend.spec.diagnosis import Diagnosis
from xbackend.spec.intents import Intents
from xbackend.spec.registry import load_runtime

if TYPE_CHECKING:
    from xbackend.backend import Backend


@dataclass(frozen=True)
class Request:
    """All that a platform's variables depend on."""

    intents: Intents
    #: Variables that will be set whatever the backend chooses, and that its choices must fit.
    given: Mapping[str, str] = field(default_factory=dict)
    #: The engine counts on a collective starting before the computation that was queued after it.
    ordered_launches: bool = False
    #: Whole weights or gradients are made and freed, layer after layer, so that no rank holds them all.
    transient_state: bool = False


@dataclass
class Environment:
    """A platform's answer to a request."""

    variables: dict[str, str] = field(default_factory=dict)
    #: Variables that must not be inherited from the shell.
    unset: list[str] = field(default_factory=list)
    #: Every intent that was changed or dropped, and why.
    notes: list[str] = field(default_factory=list)

    def set(self, name: str, value: object | None) -> None:
        """Set a variable, unless the job left its value open."""
        if value is not None:
            self.variables[name] = str(value)

    def drop(self, intents: Intents, reason: str, *keys: str) -> None:
        """Report those of `keys` that the job states and this platform cannot honour."""
        defaults = Intents()
        stated = [f"backend.{key}" for key in keys if getattr(intents, key) != getattr(defaults, key)]
        if stated:
            self.notes.append(f"dropped {', '.join(stated)}: {reason}")


@dataclass(frozen=True)
class Variable:
    """What a variable that a script exports means. With no `key` and no `read`, it is passed on as written."""

    #: The intent that takes its value.
    key: str | None = None
    allowed: range | None = None
    #: From its text to intents, or to None if no intent says that.
    read: Callable[[str], Mapping[str, object] | None] | None = None
    #: The backend sets it by itself.
    is_managed: bool = False

    def intents(self, text: str) -> Mapping[str, object] | None:
        """Raises ValueError, with what it takes."""
        if (allowed := self.allowed) and not (re.fullmatch("-?[0-9]{1,12}", text) and int(text) in allowed):
            raise ValueError(
                f"{allowed[0]} to {allowed[-1]}" + f", in multiples of {allowed.step}" * (allowed.step > 1)
            )
        if self.read:
            return self.read(text)
        return {self.key: int(text) if allowed else text} if self.key else None


def out_of_range(known: Mapping[str, Variable], variables: Mapping[str, str]) -> Iterator[str]:
    for name in filter(variables.get, known):
        try:
            known[name].intents(variables[name])
        except ValueError as error:
            yield f"{name}={variables[name]} must be {error}"


def one_of(key: str, meanings: Mapping[str, object]) -> Callable[[str], Mapping[str, object]]:
    def read(text: str) -> Mapping[str, object]:
        if text.lower() not in meanings:
            raise ValueError(" or ".join(", ".join(meanings).rsplit(", ", 1)))
        return {key: meanings[text.lower()]}

    return read


def device_list(text: str) -> Mapping[str, object]:
    if not re.fullmatch(r"[0-9]{1,4}(, ?[0-9]{1,4})*,?", text):
        raise ValueError("device numbers with commas between them")
    return {"visible_devices": [int(number) for number in re.findall("[0-9]+", text)]}


class BackendSpec(ABC):
    """What an entry point in `xbackend.backends` names."""

    name: str
    #: What else users call it, to point them to `name`.
    known_as: tuple[str, ...] = ()
    is_accelerator: bool = True
    #: `module:function`, which takes the intents and whether to emulate, and returns the `Backend`.
    runtime: str
    template: str = "base.sh.j2"
    #: A plug-in's folder of templates, which are found before the built-in ones.
    templates: Path | None = None
    #: A rendered script uses the first of these that is installed.
    launchers: tuple[str, ...] = ("torchrun",)
    #: For reading scripts: its variables, and how the names begin of which it may have more.
    variables: Mapping[str, Variable] = {}
    variable_prefixes: tuple[str, ...] = ()
    #: By a job's key: what may go wrong with it here.
    caveats: Mapping[str, str] = {}
    #: The variable that chooses devices.
    visible_devices: str | None = None
    #: What a device is called, by the launcher that books it.
    resources: Mapping[str, str] = {}
    #: For `xb doctor`: its own distributions with their modules, and what to do when torch fails to load those.
    libraries: Mapping[str, str] = {}
    load_advice: str = ""
    #: For the planner: its table of devices, and the members of `FusedKernels` that it has.
    hardware: Path | None = None
    fuses: tuple[str, ...] = ()
    #: How many gradient elements are best reduced at once. None leaves it to the engine.
    bucket_elements: int | None = None

    def device_names(self) -> list[str]:
        """Of this machine's devices, without taking any."""
        return []

    def visible_device_names(self, listed: str | None) -> list[str]:
        """Of the devices that are left when the variable `visible_devices` has the value `listed`."""
        names = self.device_names()
        if listed is None:
            return names
        words = [word.strip() for word in listed.split(",")]
        numbers = itertools.takewhile(lambda word: word.isdecimal() and int(word) < len(names), words)
        return [names[int(number)] for number in numbers]

    def diagnose_install(self, is_needed: bool) -> Iterable[Diagnosis]:
        """Whether its software fits together. Unless it `is_needed`, having none is no fault."""
        return ()

    def diagnose_variables(self, variables: Mapping[str, str]) -> Iterable[Diagnosis]:
        return [Diagnosis("error", "variables", problem) for problem in out_of_range(self.variables, variables)]

    @abstractmethod
    def is_present(self) -> bool:
        """Whether this machine has the hardware, be it usable or not."""

    @abstractmethod
    def environment(self, request: Request) -> Environment:
        """Turn intents into this platform's variables."""

    def load(self, intents: Intents, emulate: bool = False) -> "Backend":
        """The runtime half. Raises InputError when the machine cannot run this platform."""
        backend: Backend = load_runtime(self.name, self.runtime)(intents, emulate)
        return backend
