"""A rehearsal's generated videos are the same in every process, so that its losses can be compared."""

import os
import subprocess
import sys
from pathlib import Path

WRITE_VIDEOS = """
import sys
from pathlib import Path
from xbackend.data.media.generated import write_rehearsal_data
write_rehearsal_data(Path(sys.argv[1]), is_video=True)
"""


def test_the_videos_do_not_depend_on_what_was_left_in_memory():
    contents = []
    for fill_byte in ("1", "200"):
        # glibc fills each new allocation according to this variable.
        environment = os.environ | {"MALLOC_PERTURB_": fill_byte}
        subprocess.run([sys.executable, "-c", WRITE_VIDEOS, fill_byte], env=environment, check=True, timeout=60)
        contents.append([file.read_bytes() for file in sorted(Path(fill_byte).rglob("*.mp4"))])

    assert contents[0]
    assert contents[0] == contents[1]
