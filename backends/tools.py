"""Asking a vendor's own tool."""

import subprocess


def output_of(*command: str) -> str:
    """Empty if the tool is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
