"""Time `xb check` on a manifest of 10,000 images and on one of 100,000: first with nothing cached, then again."""

import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.runs import Tables, make_parser, run_xb, write_job
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, DiffusionSpec
from xbackend.spec.registry import family_spec

#: Ten times the rows may take this many times as long.
_ALLOWED_TIME_RATIO = 12
#: The labels of the two checks of each manifest.
_CHECKS = ("first", "again")


def _write_images_and_manifest(folder: Path, rows: int) -> None:
    (folder / "images").mkdir()
    lines = ["Path;Caption"]
    for row in range(rows):
        image = Image.new("RGB", size=(8 + row % 9, 12), color=row)
        image.save(folder / "images" / f"{row}.png")
        # Paths are written as on Windows and in another case, which is the slowest to look up.
        lines.append(f'Images\\{row}.PNG;"image, number {row}"')
    (folder / "data.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")


def _job_tables() -> Tables:
    spec = family_spec("hidream")
    assert isinstance(spec, DiffusionSpec)
    frozen_components = {name: RANDOM for name in spec.components if name not in (TRANSFORMER, SCHEDULER)}
    return {
        "model": {"source": "hidream-i1", "components": frozen_components},
        "data": {"path": "data.csv", "cache": "cache", "aspect_ratios": [0.75, 1.0, 1.33]},
    }


def _time_checks(rows: int) -> dict[str, float]:
    """Return the seconds of each of two checks of a new manifest, by the check's label."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        _write_images_and_manifest(Path(folder), rows)
        job = write_job(Path(folder), _job_tables())
        for label in _CHECKS:
            started = time.perf_counter()
            run_xb("check", job)
            seconds[label] = time.perf_counter() - started
    return seconds


def main() -> None:
    tiny = make_parser(__doc__).parse_args().tiny
    rows = 10 if tiny else 10_000
    fixed_seconds = min(_time_checks(1).values())
    small_manifest = _time_checks(rows)
    large_manifest = _time_checks(10 * rows)

    ratios = []
    for label in _CHECKS:
        small = small_manifest[label] - fixed_seconds
        large = large_manifest[label] - fixed_seconds
        ratio = large / small
        ratios.append(ratio)
        print(f"{label}: {small:.2f} s and {large:.2f} s beyond the {fixed_seconds:.2f} s of one row: {ratio:.1f}x")
    if not tiny and max(ratios) > _ALLOWED_TIME_RATIO:
        sys.exit(1)


if __name__ == "__main__":
    main()
