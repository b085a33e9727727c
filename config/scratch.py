"""A folder for the few small files that outlast a process. recrawl works without one."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def own_folder() -> Path | None:
    with suppress(OSError):  # a read-only container has no temporary folder
        folder = Path(tempfile.gettempdir(), f"recrawl-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():
            return folder
    return None
