"""Tells which version of the rules for choosing files and captions a job uses."""

from xbackend.job.schema import Data


def uses_legacy_rules(data: Data) -> bool:
    """Return whether the job sets `data.file_rules = 1`, as a run with checkpoint format 1 does when it resumes.

    Such a run must find the data that it began with. Files are then chosen by extension alone, no file is held out or
    removed as a mask or a copy, and captions are used exactly as written.
    """
    return data.file_rules == 1
