"""The tensors of a file that `torch.save` wrote, read without executing its pickle.

The file is a zip of one pickle and the tensors' raw bytes. The pickle's opcodes are only listed, and the few that
describe a dict of tensors are followed here. No name in it is ever imported or called.
"""

import hashlib
import math
import pickletools
import struct
import zipfile
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.models.checkpoint import DTYPES, Checkpoint, Entry
from jaxserve.protocol import ConfigError

MAX_PICKLE_BYTES = 2**20  # a tensor takes about 150
MAX_AXES = 8
ADVICE = "ask its publisher for model.safetensors"
STORAGES = {
    "BFloat16": "BF16",
    "Half": "F16",
    "Float": "F32",
    "Double": "F64",
    "Long": "I64",
    "Int": "I32",
    "Byte": "U8",
    "Bool": "U8",
}
LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE")
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip's member: the lengths of what lies between it and the data


class Maker(Enum):
    DICT = "collections OrderedDict"
    TENSOR = "torch._utils _rebuild_tensor_v2"
    PARAMETER = "torch._utils _rebuild_parameter"


@dataclass(frozen=True)
class Storage:
    type: str
    key: str | None = None  # without one, it is only the name of the type


@dataclass(frozen=True)
class View:
    """A tensor. Its offset and strides count elements of its storage."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


NAMES: dict[str, Any] = {maker.value: maker for maker in Maker} | {
    f"torch {name}Storage": Storage(kind) for name, kind in STORAGES.items()
}


class Refused(Exception):
    """What follows "cannot be loaded:" in the message."""


class TorchFile(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path.parent, {})
        self._path = path
        try:
            self._views, self._starts = _index(path)
        except Refused as error:
            raise ConfigError(f"{path} cannot be loaded: {error}; {ADVICE}") from None
        except OSError as error:
            raise ConfigError(f"cannot read the weight file {path}: {error}") from None
        except (zipfile.BadZipFile, struct.error, LookupError, ValueError, EOFError, RuntimeError) as error:
            with path.open("rb") as file:
                start = file.read(23)
            if start == b"version https://git-lfs":
                raise ConfigError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from None
            if start.startswith(b"\x80"):
                raise ConfigError(f"{path} is a bare pickle, as torch wrote before version 1.6; {ADVICE}") from None
            reason = f"{error!s:.200}"
            raise ConfigError(f"the weight file {path} is truncated or damaged ({reason}); download it again") from None
        self.entries.update({name: Entry(view.shape, view.storage.type, path) for name, view in self._views.items()})

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        view = self._views[name]
        dtype = DTYPES[view.storage.type]
        start, strides = self._starts[name], [stride * dtype.itemsize for stride in view.strides]
        try:
            return np.array(np.ndarray(view.shape, dtype, np.memmap(self._path, mode="r"), start, strides)[index])
        except (OSError, ValueError, TypeError) as error:
            raise ConfigError(f"cannot read {name} from {self._path}: {error}") from None

    def identity(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _index(path: Path) -> tuple[dict[str, View], dict[str, int]]:
    """Each tensor, and where in the file its first element is."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
            raise Refused("it is compressed, which torch.save never does")
        if "data.pkl" not in members:
            raise Refused("it is a zip file without data.pkl")

        def whole(name: str) -> bytes:
            if (size := max(members[name].file_size, members[name].compress_size)) > MAX_PICKLE_BYTES:
                raise Refused(f"its {name} has {size} bytes, and at most {MAX_PICKLE_BYTES} are read")
            return archive.read(members[name])

        if "byteorder" in members and whole("byteorder") != b"little":
            raise Refused("it was written on a big-endian machine")
        views, starts, end = _follow(whole("data.pkl")), {}, path.stat().st_size
        if not isinstance(views, dict) or not all(isinstance(view, View) for view in views.values()):
            raise Refused("it holds something other than a dict of tensors")
        for name, view in views.items():
            member, itemsize = members[f"data/{view.storage.key}"], DTYPES[view.storage.type].itemsize
            file.seek(member.header_offset)
            first = sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))) + file.tell()
            held = min(member.file_size, end - first) // itemsize
            last = view.offset + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
            if (count := math.prod(view.shape)) and max(last + 1, count) > held:
                raise ValueError(f"{name!r:.80} reaches past its {held} stored values")
            starts[name] = first + view.offset * itemsize
        return views, starts


def _follow(pickled: bytes) -> Any:
    """One pass, in which no opcode does more work than it has operands."""
    stack: list[Any] = []
    below: list[list[Any]] = []  # the stack before each mark
    memo: dict[int, Any] = {}

    def operands(count: int | None) -> list[Any]:
        """The last so many, or all since the mark."""
        nonlocal stack
        if count is None:
            marked, stack = stack, below.pop()
            return marked
        return [stack.pop() for _ in range(count)][::-1]

    for opcode, argument, _ in pickletools.genops(pickled):
        value: Any
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                continue
            case "MARK":
                below.append(stack)
                stack = []
                continue
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = value = stack.pop()
            case "BINGET" | "LONG_BINGET":
                value = memo[argument]  # type: ignore[index]
            case "EMPTY_DICT":
                value = {}
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                value = tuple(operands(None if name == "TUPLE" else int(name[-1])))
            case "SETITEM" | "SETITEMS":
                items = operands(2 if name == "SETITEM" else None)
                if not isinstance(value := stack.pop(), dict) or not all(type(key) is str for key in items[::2]):
                    raise Refused("it holds something other than a dict of tensors")
                value.update(zip(items[::2], items[1::2], strict=True))
            case "BUILD":  # a state dict's `_metadata`, which is dropped
                value, _ = operands(2)
            case "GLOBAL" | "STACK_GLOBAL":
                value = _named([argument] if name == "GLOBAL" else operands(2))
            case "BINPERSID":
                value = _storage(stack.pop())
            case "REDUCE":
                value = _made(*operands(2))
            case _ if name in LITERALS or name in CONSTANTS:
                value = CONSTANTS.get(name, argument)
            case _:
                raise Refused(f"its pickle has the opcode {name}, which a dict of tensors does not need")
        stack.append(value)
    return stack.pop()


def _named(words: list[Any]) -> Any:
    name = " ".join(word[:100] if type(word) is str else "?" for word in words)
    if name not in NAMES:
        raise Refused(f"its pickle asks to run {name.replace(' ', '.')!r}, and only plain tensors are read")
    return NAMES[name]


def _storage(identifier: Any) -> Storage:
    match identifier:
        case ("storage", Storage(kind), str(key), _, _):
            return Storage(kind, key[:100])
    raise Refused("its pickle refers to something other than a tensor's storage")


def _made(maker: Any, arguments: Any) -> Any:
    match maker, arguments:
        case Maker.DICT, ():
            return {}
        case Maker.PARAMETER, (View() as view, _, _):
            return view
        case Maker.TENSOR, (Storage(_, str()) as storage, offset, tuple(shape), tuple(strides), _, _) if len(
            shape
        ) == len(strides) <= MAX_AXES and all(
            type(number) is int and 0 <= number < 2**48 for number in (offset, *shape, *strides)
        ):
            return View(storage, offset, shape, strides)
    raise Refused("its pickle makes something other than a plain tensor")
