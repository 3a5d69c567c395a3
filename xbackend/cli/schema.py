"""`xb schema`: print the job file's JSON Schema."""

import json


def schema() -> None:
    """Print the job file's JSON Schema, for editors and other tools."""
    from xbackend.job.json_schema import job_schema

    print(json.dumps(job_schema(), indent=2))
