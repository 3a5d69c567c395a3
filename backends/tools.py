"""Runs a vendor's command-line tool, such as nvidia-smi, so that a platform can list its devices without torch."""

import subprocess

_TIMEOUT_SECONDS = 30


def run_vendor_tool(*command: str) -> str:
    """Return what the command prints, or an empty string if the tool is missing or fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=True)
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
    return result.stdout
