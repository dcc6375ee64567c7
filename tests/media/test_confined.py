"""A worker that stays between files: whatever one file does to it, the next is read."""

import os
import sys

import numpy as np
import pytest

from jaxserve.media import confined
from jaxserve.media.picture_worker import Cutter
from jaxserve.media.pictures import Tiling
from jaxserve.protocol import InvalidRequest, JaxserveError
from jaxserve.protocol.images import Image
from tests.media import cases

WORKER = """
import os, re, signal
from jaxserve.media import confined
from jaxserve.protocol import InvalidRequest

def read(data):
    if data == b"refuse":
        raise InvalidRequest("the file is odd")
    faults = {
        b"allocate": lambda: bytearray(2**32),
        b"hang": lambda: re.fullmatch("(a+)+b", "a" * 99),
        b"crash": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        b"bug": lambda: 1 / 0,
    }
    faults.get(data, int)()
    return b"%d %b" % (os.getpid(), data)

confined.work(lambda: confined.answer(read, "the file", 0.5))
"""


@pytest.mark.parametrize(
    ("data", "kind", "told", "stays"),
    [
        (b"refuse", InvalidRequest, "the file is odd", True),
        (b"allocate", InvalidRequest, "the file needs more than 2048 MiB", True),
        (b"hang", InvalidRequest, "the file takes too long to read", False),
        (b"crash", InvalidRequest, "the file is damaged", False),
        (b"bug", JaxserveError, "the server failed to read the file", False),
    ],
)
def test_a_fault_costs_one_file(data, kind, told, stays):
    worker = confined.Resident([sys.executable, "-c", WORKER])
    before = int(worker.ask(b"", "the file"))
    with pytest.raises(JaxserveError, match=told) as caught:
        worker.ask(data, "the file")
    after, echo = worker.ask(b"x" * 10**6, "the file").split()
    assert (caught.type, int(after) == before, echo) == (kind, stays, b"x" * 10**6)
    worker.close()
    with pytest.raises(ProcessLookupError):
        os.kill(int(after), 0)


@pytest.mark.parametrize("low_detail", [False, True])
def test_a_worker_cuts_the_tiles_that_this_process_would(low_detail):
    tiling, image = Tiling(32, 64, True, 1, 16), Image(cases.saved(cases.picture((90, 70))), low_detail)
    cutter = Cutter(tiling, 1)
    np.testing.assert_array_equal(cutter.tiles(image), np.stack(tiling.tiles(image)))
    cutter.close()
