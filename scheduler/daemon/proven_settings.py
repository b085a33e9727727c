"""Whether a daemon with these very settings has worked on this host.

If it has, a refusal at the start means that the database has changed, as when a password expires. The database itself
cannot tell us that, since we may not get in.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from config.loading import Config
from config.scratch import own_folder


class ProvenSettings:
    def __init__(self, config: Config) -> None:
        folder = os.environ.get("STATE_DIRECTORY") or own_folder()  # systemd sets the first, which outlasts a reboot
        digest = hashlib.sha256(json.dumps(config.public_settings(), sort_keys=True).encode()).hexdigest()
        self._mark = Path(folder, f"worked-{digest[:32]}") if folder else None
        self.have_worked = self._mark is not None and os.path.exists(self._mark)

    def note_that_they_work(self) -> None:
        with suppress(OSError):
            if self._mark:
                self._mark.touch()
