"""Writes a diffusion example at the toy size of `--rehearse`, without the features whose libraries are missing."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from xbackend.data.media.generated import write_rehearsal_data
from xbackend.job.examples import example_names, example_text
from xbackend.job.file import JobFile, parse_job
from xbackend.job.rehearsal import build_rehearsal_job
from xbackend.job.schema import Job, WeightedPath
from xbackend.job.toml_writing import dump_job


def toy_job(example: str, folder: Path) -> Job:
    """Return the example at toy size for one device, with its data and cache in `folder`."""
    example_job = parse_job(example_text(example), example)
    job = build_rehearsal_job(JobFile(example_job, example, folder), devices=1).job
    job = job.with_values(data={"cache": str(folder / "cache")})

    if find_spec("av") is None and job.data.frames != [1]:
        print("av is not installed, so this video model trains on images, and samples images.")
        images = write_rehearsal_data(folder, is_video=False)
        job = job.with_values(data={"path": [WeightedPath(path=str(images))], "frames": [1]})
    if find_spec("bitsandbytes") is None and job.memory.text_encoder_4bit:
        print("bitsandbytes is not installed, so the text encoders are not quantized.")
        job = job.with_values(memory={"text_encoder_4bit": False})
    return job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=example_names())
    parser.add_argument("job", type=Path, help="the file to write. Its data goes beside it")
    options = parser.parse_args()
    job = toy_job(options.example, options.job.absolute().parent)
    options.job.write_text(dump_job(job), encoding="utf-8")


if __name__ == "__main__":
    main()
