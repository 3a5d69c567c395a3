"""The options that say where and how a job is launched, as opposed to what it trains."""

from dataclasses import dataclass

from xbackend.spec.backend import BackendSpec


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """The flags that `xb train`, `xb verify`, `xb prepare` and `xb render` share."""

    platform: BackendSpec
    #: Run the platform's backend on the CPU, over gloo.
    emulate: bool = False
    #: Run the job at toy size.
    rehearse: bool = False
    #: `--devices` and `--output` as they were typed. A rehearsal obeys these, where it ignores the job's own keys.
    devices: int | None = None
    output: str | None = None

    @property
    def is_toy(self) -> bool:
        """Whether the job will not meet the real devices at its real size, so that any layout fits."""
        return self.rehearse or self.emulate
