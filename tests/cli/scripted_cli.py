"""The real `jaxserve` command over a `ScriptedBackend`, steered by files in the folder that is given as MODEL.

`loading` holds up the load while it exists. `hold` makes requests wait before their third token until `release` exists.
`dead` is a dead engine's cause, and `stuck` makes closing hang too. `base` takes the chat template away.
"""

import sys
import threading
import time
from pathlib import Path

from jaxserve.cli import local, main
from tests.scripted import ScriptedBackend


class Steered(ScriptedBackend):
    def __init__(self, folder):
        super().__init__(has_template=not (folder / "base").exists())
        self.folder = folder
        self.hold_at = 2 if (folder / "hold").exists() else None

    def failure(self):
        if (self.folder / "release").exists():
            self.release.set()
        return "a step has hung" if (self.folder / "dead").exists() else None

    def close(self):
        super().close()
        if (self.folder / "stuck").exists():
            threading.Event().wait()


def load(config, process):
    folder = Path(config.model)
    while (folder / "loading").exists():
        time.sleep(0.01)
    return Steered(folder)


if __name__ == "__main__":
    sys.modules["jax"] = None  # importing it now fails
    local.load = load
    main()
