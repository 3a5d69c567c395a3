"""Time `xb check` on a manifest of 10,000 images and on one of 100,000: first with nothing cached, then again."""

import io
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.runs import command_line, write_job, xb
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, DiffusionSpec
from xbackend.spec.registry import family_spec

#: Ten times the rows may take this many times as long.
_TARGET = 12


def _seconds(rows: int) -> list[float]:
    spec = family_spec("hidream")
    assert isinstance(spec, DiffusionSpec)
    with tempfile.TemporaryDirectory() as name:
        folder, lines = Path(name), ["Path;Caption"]
        (folder / "images").mkdir()
        for row in range(rows):
            Image.new("RGB", (8 + row % 9, 12), row).save(content := io.BytesIO(), "PNG")
            (folder / f"images/{row}.png").write_bytes(content.getvalue())
            # As Windows would have it, which is the slowest to look up.
            lines.append(f'Images\\{row}.PNG;"image, number {row}"')
        (folder / "data.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
        frozen = {name: RANDOM for name in spec.components if name not in (TRANSFORMER, SCHEDULER)}
        data = {"path": "data.csv", "cache": "cache", "aspect_ratios": [0.75, 1.0, 1.33]}
        job, times = write_job(folder, {"model": {"source": "hidream-i1", "components": frozen}, "data": data}), []
        for _ in range(2):
            started = time.perf_counter()
            xb("check", job)
            times.append(time.perf_counter() - started)
    return times


def main() -> None:
    tiny = command_line(__doc__).parse_args().tiny
    start, few, many = map(_seconds, (1, 10, 100) if tiny else (1, 10_000, 100_000))
    ratios = []
    for index, label in enumerate(("first", "again")):
        small, large = (times[index] - min(start) for times in (few, many))
        ratios.append(large / small)
        print(f"{label}: {small:.2f} s and {large:.2f} s beyond the {min(start):.2f} s of one row: {ratios[-1]:.1f}x")
    sys.exit(not tiny and max(ratios) > _TARGET)


if __name__ == "__main__":
    main()
