"""Import other trainers' launch scripts and config files as xbackend jobs, without running them.

A dialect is the importer for one trainer's flags, such as Megatron-LM's. "Upstream" means that trainer. An import has
these steps:

1. `shell/` evaluates the script, and lists the commands that it would run.
2. `launch_command.py` splits each command into its launcher and its trainer's arguments.
3. `launchers.py`, and the dialect that `trainers.py` chooses, fill in a `JobDraft`: the job under construction.
4. `opening.py` validates the draft as a job, and `result.py` prints it.

`importer.py` drives the first three steps.
"""
