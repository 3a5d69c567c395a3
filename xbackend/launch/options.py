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
    #: `--devices` and `--output` from the command line. A rehearsal uses these, but ignores the equivalent job keys.
    devices: int | None = None
    output: str | None = None

    @property
    def is_toy(self) -> bool:
        """Whether the job runs at toy size or emulated, so that the real devices' memory does not limit its layout."""
        return self.rehearse or self.emulate
