"""Files that `torch.save` wrote. `tests/heads/record.py` made the samples."""

import os
import pickle
import random
import zipfile

import numpy as np
import pytest

from jaxserve.models.torch_file import TorchFile
from jaxserve.protocol import ConfigError
from tests import heads

STATE_DICT, VIEWS = heads.AUTHORS / "pytorch_model.bin", heads.AUTHORS.parent / "views.bin"


def repacked(path, compression=zipfile.ZIP_STORED, **changed):
    with zipfile.ZipFile(VIEWS) as source, zipfile.ZipFile(path, "w", compression) as archive:
        for name in source.namelist():
            archive.writestr(name, changed.get(name.partition("/")[2], source.read(name)))
    return path


def test_a_state_dict_has_the_values_that_were_saved():
    file, expected = TorchFile(STATE_DICT), heads.weights(32)
    assert set(file.names()) == set(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(file.read(name, ()), value)
    np.testing.assert_array_equal(file.read("fc.weight", (slice(3, 5), slice(7, 9))), expected["fc.weight"][3:5, 7:9])


def test_views_parameters_and_scalars_are_read():
    file, whole = TorchFile(VIEWS), np.arange(24).reshape(4, 6)
    assert file.read("part", ()).tolist() == whole[1:3, 2:5].tolist()
    assert (file.read("turned", ()).tolist(), file.entries["turned"].type) == (whole.T.tolist(), "BF16")
    assert file.read("single", ()) == 2.5


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_that_would_call_a_function_is_refused_and_not_run(tmp_path, protocol):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    pickled = pickle.dumps({"fc.weight": Folder()}, protocol)
    with pytest.raises(ConfigError, match=r"(asks to run 'posix.mkdir'|has the opcode DICT).*model.safetensors"):
        TorchFile(repacked(tmp_path / "a.bin", **{"data.pkl": pickled}))
    assert not (tmp_path / "made").exists()
    pickle.loads(pickled)
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"data.pkl": pickle.dumps({"epoch": 3})}, "other than a dict of tensors"),
        ({"data.pkl": bytes(2**20 + 1)}, "has 1048577 bytes"),
        ({"data/0": bytes(16)}, "'part' reaches past its 2 stored values"),
        ({"byteorder": b"big"}, "big-endian"),
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed"),
    ],
)
def test_an_archive_that_is_not_plain_tensors_is_refused(tmp_path, changed, message):
    with pytest.raises(ConfigError, match=message):
        TorchFile(repacked(tmp_path / "a.bin", **changed))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated or damaged"),
        (STATE_DICT.read_bytes()[:50_000], "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps(1, 2), "before version 1.6"),
    ],
    ids=["empty", "cut", "pointer", "old"],
)
def test_a_file_that_is_no_archive_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        TorchFile(tmp_path / "a.bin")


def test_a_damaged_byte_anywhere_gives_tensors_or_a_clear_error(tmp_path):
    with zipfile.ZipFile(VIEWS) as archive:
        pickled = archive.read("views/data.pkl")
    draw, refused, path = random.Random(0), 0, tmp_path / "a.bin"
    for in_pickle in [True, False] * 150:
        damaged = bytearray(pickled if in_pickle else VIEWS.read_bytes())
        damaged[draw.randrange(len(damaged))] = draw.randrange(256)
        repacked(path, **{"data.pkl": bytes(damaged)}) if in_pickle else path.write_bytes(damaged)
        try:
            file = TorchFile(path)
            assert all(file.read(name, ()).shape == entry.shape for name, entry in file.entries.items())
        except ConfigError:
            refused += 1
    assert 100 < refused < 300
