"""The reasons for which a run stops early and saves: a signal, or its time limit."""

import signal

#: The signals that stop a run. Slurm warns of its time limit with SIGUSR1.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
#: The stop reason for a run that has reached its time limit. The other reasons are the names of signals.
TIME_LIMIT = "train.max_minutes"
#: Every reason to stop, after None for no reason. Ranks agree on a reason by its index here.
STOP_REASONS = (None, TIME_LIMIT, *[number.name for number in STOP_SIGNALS])


def list_stop_signals() -> list[signal.Signals]:
    """Return the signals that stop this process. SIGHUP is left out if it is ignored, as it is under nohup."""
    handled: list[signal.Signals] = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        handled.remove(signal.SIGHUP)
    return handled
