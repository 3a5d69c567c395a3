"""The interface that describes a backend (a platform such as CUDA, Ascend or the CPU) without importing torch.

A job's `[backend]` table (`Intents`) has vendor-neutral settings such as `log_level`. A `BackendSpec` translates
them to the platform's environment variables, such as `NCCL_DEBUG`. Its table of `Variable`s translates the other way,
for `xb import`. The `Backend` object that drives the device is imported only by `BackendSpec.load`.
"""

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

#: Keys of the `[backend]` table with their values.
IntentValues = Mapping[str, object]


@dataclass(frozen=True)
class Request:
    """Everything that a platform's environment variables depend on."""

    #: The job's `[backend]` table.
    intents: Intents
    #: The job's `[env]` table. These variables override the backend's, and its other choices must be consistent with
    #: them.
    job_env: Mapping[str, str] = field(default_factory=dict)
    #: Whether the engine relies on a collective starting before the kernels that are queued after it.
    ordered_launches: bool = False
    #: Whether unsharded weights or gradients are allocated and freed layer by layer, as under ZeRO-2 and ZeRO-3.
    transient_state: bool = False


@dataclass
class Environment:
    """The environment variables that a platform needs for one job."""

    variables: dict[str, str] = field(default_factory=dict)
    #: Variables that must not be inherited from the shell.
    unset: list[str] = field(default_factory=list)
    #: A message for each key of `[backend]` that was changed or dropped, with the reason.
    notes: list[str] = field(default_factory=list)

    def set(self, name: str, value: object | None) -> None:
        """Set a variable to `str(value)`. A value of None, which is an unset job key, sets nothing."""
        if value is not None:
            self.variables[name] = str(value)

    def drop(self, intents: Intents, reason: str, *keys: str) -> None:
        """Add a note that this platform ignores the `[backend]` `keys`, if the job changes any from its default."""
        defaults = Intents()
        changed_keys = []
        for key in keys:
            if getattr(intents, key) != getattr(defaults, key):
                changed_keys.append(f"backend.{key}")
        if changed_keys:
            self.notes.append(f"dropped {', '.join(changed_keys)}: {reason}")


@dataclass(frozen=True)
class Variable:
    """What one of a platform's variables means, when a script that is being imported exports it.

    A variable with no `key` and no `read` is passed on as written.
    """

    #: The key of `[backend]` that takes the variable's value.
    key: str | None = None
    #: The whole numbers that the variable may have. None allows any text.
    allowed: range | None = None
    #: A function that converts the variable's value to keys of `[backend]`. It returns None if no key is equivalent.
    read: Callable[[str], IntentValues | None] | None = None
    #: Whether the backend sets the variable by itself.
    is_managed: bool = False

    def intents(self, text: str) -> IntentValues | None:
        """Return the keys of `[backend]` that are equivalent to the value `text`, or None if there are none.

        For an invalid value, this raises a ValueError whose message completes the sentence "NAME=VALUE must be ...".
        """
        if self.allowed:
            _require_number_in(self.allowed, text)
        if self.read:
            return self.read(text)
        if not self.key:
            return None
        if self.allowed:
            return {self.key: int(text)}
        return {self.key: text}


def _require_number_in(allowed: range, text: str) -> None:
    """Raise a ValueError such as "0 to 252, in multiples of 4" unless `text` is a whole number in `allowed`."""
    if re.fullmatch("-?[0-9]{1,12}", text) and int(text) in allowed:
        return
    expected = f"{allowed[0]} to {allowed[-1]}"
    if allowed.step > 1:
        expected += f", in multiples of {allowed.step}"
    raise ValueError(expected)


def find_invalid_variables(known: Mapping[str, Variable], variables: Mapping[str, str]) -> Iterator[str]:
    """Yield an error message for each of the `known` variables that has an invalid value in `variables`."""
    for name, variable in known.items():
        value = variables.get(name)
        if not value:
            continue
        try:
            variable.intents(value)
        except ValueError as error:
            yield f"{name}={value} must be {error}"


def make_choice_parser(key: str, meanings: Mapping[str, object]) -> Callable[[str], IntentValues]:
    """Return a `Variable.read` function that looks a value up in `meanings`, ignoring case, and sets `key`.

    For example, `make_choice_parser("log_level", {"warn": "warning"})` converts "WARN" to
    `{"log_level": "warning"}`.
    """
    words = list(meanings)
    expected = words[-1]
    if len(words) > 1:
        expected = f"{', '.join(words[:-1])} or {words[-1]}"

    def read(text: str) -> IntentValues:
        if text.lower() not in meanings:
            raise ValueError(expected)
        return {key: meanings[text.lower()]}

    return read


def parse_visible_devices(text: str) -> IntentValues:
    """Read a value such as "0,1,2" as `backend.visible_devices`. This is a `Variable.read`."""
    if not re.fullmatch(r"[0-9]{1,4}(, ?[0-9]{1,4})*,?", text):
        raise ValueError("device numbers with commas between them")
    numbers = re.findall("[0-9]+", text)
    return {"visible_devices": [int(number) for number in numbers]}


class BackendSpec(ABC):
    """The description of one platform. Each entry point in the group `xbackend.backends` refers to an instance."""

    name: str
    #: Other names that users may try for the platform. They are not accepted, but lead to a suggestion of `name`.
    known_as: tuple[str, ...] = ()
    is_accelerator: bool = True
    #: `module:function`, which takes the intents and whether to emulate, and returns the `Backend`.
    runtime: str
    #: The platform's collective library, as torch.distributed names it. An error that mentions it is blamed on
    #: another rank.
    collectives: str = ""

    #: The Jinja template from which `xb render` generates a launch script.
    template: str = "base.sh.j2"
    #: A plug-in's folder of templates, which are found before the built-in ones.
    templates: Path | None = None
    #: A rendered script uses the first of these launchers that is installed.
    launchers: tuple[str, ...] = ("torchrun",)
    #: The scheduler's resource name for a device, such as "nvidia.com/gpu", keyed by launcher name.
    resources: Mapping[str, str] = {}

    #: The platform's own environment variables, for reading scripts.
    variables: Mapping[str, Variable] = {}
    #: A variable with one of these prefixes also belongs to the platform, even if `variables` does not list it.
    variable_prefixes: tuple[str, ...] = ()
    #: The name of the variable that selects devices, such as `CUDA_VISIBLE_DEVICES`.
    visible_devices: str | None = None
    #: Warnings about features that may not work on this platform, keyed by the job key that turns the feature on.
    caveats: Mapping[str, str] = {}

    #: For `xb doctor`: the platform's Python distributions, each mapped to the name of its module.
    libraries: Mapping[str, str] = {}
    #: For `xb doctor`: what to do when torch fails to load those libraries.
    load_advice: str = ""

    #: For the planner: the file with the platform's table of devices.
    hardware: Path | None = None
    #: For the planner: the members of `FusedKernels` that the platform has.
    fused_kernel_names: tuple[str, ...] = ()
    #: How many gradient elements are best reduced at once. None leaves that to the engine.
    bucket_elements: int | None = None

    def device_names(self) -> list[str]:
        """Return the name of each device in this machine, without initializing any of them."""
        return []

    def visible_device_names(self, listed: str | None) -> list[str]:
        """Return the names of the devices that `listed` selects, or of all devices if it is None.

        `listed` is the value of the platform's variable for visible devices, such as "0,2" in `CUDA_VISIBLE_DEVICES`.
        """
        names = self.device_names()
        if listed is None:
            return names

        visible = []
        for entry in listed.split(","):
            number = entry.strip()
            # The list ends at its first invalid entry, as it does for the drivers.
            if not number.isdecimal() or int(number) >= len(names):
                break
            visible.append(names[int(number)])
        return visible

    def diagnose_install(self, is_needed: bool) -> Iterable[Diagnosis]:
        """For `xb doctor`: check the platform's software versions. Its absence is an error only if `is_needed`."""
        return ()

    def diagnose_variables(self, variables: Mapping[str, str]) -> Iterable[Diagnosis]:
        """For `xb doctor`: return an error for each of the platform's variables that has an invalid value."""
        problems = find_invalid_variables(self.variables, variables)
        return [Diagnosis("error", "variables", problem) for problem in problems]

    @abstractmethod
    def is_present(self) -> bool:
        """Return whether this machine has the hardware, even if it is not usable."""

    @abstractmethod
    def environment(self, request: Request) -> Environment:
        """Turn a job's intents into this platform's variables."""

    def load(self, intents: Intents, emulate: bool = False) -> "Backend":
        """Import and create the platform's `Backend`. Raises InputError if this machine cannot run the platform."""
        open_backend = load_runtime(self.name, self.runtime)
        backend: Backend = open_backend(intents, emulate)
        return backend
