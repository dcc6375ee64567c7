"""A run's folder: its Orbax checkpoints, its history and its export."""

import contextlib
import fcntl
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp

from jaxserve.models.config import read_json
from jaxserve.models.orbax_checkpoint import reason_of
from jaxserve.protocol import ConfigError

FORMAT, VERSION = "jaxserve-tune", 1
MARK, CHECKPOINTS, EXPORT, METRICS, PLOT = "run.json", "checkpoints", "model", "metrics.jsonl", "loss.png"

logger = logging.getLogger("jaxserve")


class Notes(NamedTuple):
    """What a checkpoint holds beside its arrays."""

    facts: Mapping[str, Any]  # all that decides the result
    history: list[dict[str, float]]


class RunFolder:
    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(path / CHECKPOINTS, options=options, item_names=("state", "notes"))

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def notes(self, step: int) -> Notes:
        notes = self._restore(step, notes=ocp.args.JsonRestore())["notes"]
        return Notes(notes["facts"], notes["history"])

    def state(self, step: int, like: Any) -> Any:
        """`like` gives the structure, the shapes and the shardings, which need not be those that were saved."""
        restored = self._restore(step, state=ocp.args.StandardRestore(named := _named(like)))["state"]
        return jax.tree.unflatten(jax.tree.structure(like), [restored[name] for name in named])

    def save(self, step: int, state: Any, notes: Notes) -> None:
        """It returns once the arrays are on the host. A checkpoint appears whole or not at all."""
        items = {"state": ocp.args.StandardSave(_named(state)), "notes": ocp.args.JsonSave(notes._asdict())}
        with self._writing():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._writing():
            self._manager.close()

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax raises many kinds, plain ones among them
            raise ConfigError(
                f"cannot resume from {self.path / CHECKPOINTS / str(step)}: {reason_of(error)}. If it is damaged, "
                "remove it to resume from the one before"
            ) from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises the latter for a failed write
            raise ConfigError(f"cannot write a checkpoint in {self.path}: {reason_of(error)}") from error


def checked_output(output: Any) -> Path:
    """It must be new, empty, or a run's."""
    text = os.fspath(output) if isinstance(output, str | os.PathLike) else None
    if not text or "\0" in text or re.match(r"\w+://", text):
        raise ConfigError(f"the output must be the path of a folder on this machine, got {output!r:.200}")
    path = Path(os.path.realpath(os.path.expanduser(text)))
    if os.path.isfile(path / MARK) and (path / MARK).stat().st_size:
        mark = read_json(path / MARK)
        if mark.get("format") == FORMAT:
            if mark.get("version") != VERSION:
                raise ConfigError(f"{path} is a run of version {mark.get('version')!r:.20}, and this reads {VERSION}")
            return path
    elif not os.path.lexists(path) or (path.is_dir() and {each.name for each in path.iterdir()} <= {MARK}):
        return path
    raise ConfigError(f"{path} exists and is not a training run, so it stays; choose another output")


@contextlib.contextmanager
def open_folder(path: Path, keep: int) -> Iterator[RunFolder]:
    """On leaving, it waits for the checkpoint that is being written."""
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            mark = stack.enter_context((path / MARK).open("a"))
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which the kernel releases if the process dies
            if not mark.tell():
                print(json.dumps({"format": FORMAT, "version": VERSION}), file=mark, flush=True)
        except BlockingIOError:
            raise ConfigError(f"another run is writing {path}; wait for it, or choose another output") from None
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None
        yield stack.enter_context(contextlib.closing(RunFolder(path, keep)))


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
