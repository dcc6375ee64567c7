import pytest

from jaxserve.cli import config_file
from jaxserve.cli.settings import ServerConfig, checked, pick
from jaxserve.engine.config import EngineConfig
from jaxserve.protocol import ConfigError

CLEAN = "model: org/name\nrevision: '0123'\nmax-model-len: 4096\nenable-prefix-caching: false\nstep-timeout: 10.0\n"
VALUES = {
    "model": "org/name",
    "revision": "0123",
    "max_model_len": 4096,
    "enable_prefix_caching": False,
    "step_timeout": 10.0,
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n# comment\n\n" + CLEAN + "...\n",
        CLEAN + "---\n",
        CLEAN.replace("-", "_"),
        CLEAN.replace("max-", "--max-"),
        CLEAN.replace("'", "").replace("false", "No").replace("10.0", "1e1").replace("4096", '"4096"'),
        CLEAN + "dtype: null\n",
    ],
)
def test_each_way_of_saving_a_file_gives_the_same_settings(saved, content):
    assert config_file.read(saved(content)) == VALUES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("port: 1\nmax-model-length: 5\n", "line 2: unknown setting 'max-model-length'; did you mean max_model_len"),
        ("max-num-seqs: 1\nmax_num_seqs: 2\n", "line 2: max_num_seqs is already set on line 1"),
        ("api-key:\n", "line 1: api_key has no value"),
        ("port: 8,000\n", "port must be an integer, got '8,000'"),
        ("enable-prefix-caching: maybe\n", "must be true or false"),
        ("mesh:\n  tensor: 2\n", "mesh must be a single value"),
        ("- model\n", "must hold one YAML mapping"),
        ("port: 1\n---\nport: 2\n", "must hold one YAML mapping"),
        ("port: 1\napi-key: 'secret\n", "not valid YAML"),
        ("model:\u00a0m\nport: 1\n", "line 1: a no-break space"),
        ("model: é\n".encode("cp1252"), "not UTF-8"),
        pytest.param("model: " + "[" * 2000, "nested too deeply", id="deep"),
        pytest.param("#" * (2**20 + 1), "is over 1048576 bytes", id="huge"),
    ],
)
def test_a_bad_file_is_refused_by_line_and_never_quotes_a_key(saved, content, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        config_file.read(saved(content))
    assert "secret" not in str(raised.value)


def test_flags_override_the_file_under_either_name_for_the_mesh(saved):
    path = saved("port: 1\nhost: localhost\nmesh: tensor=4\n")
    given = {"port": 0, "tensor_parallel_size": 2}
    assert config_file.merged(path, given) == given | {"host": "localhost"}


def test_the_ready_files_are_valid_and_listen_on_loopback(pytestconfig):
    paths = list((pytestconfig.rootpath / "configs").glob("*.yaml"))
    assert paths
    for path in paths:
        values = config_file.read(str(path))
        for each in values.get("models") or [values]:
            EngineConfig(each["model"], **pick(EngineConfig, values | each))
        assert checked(ServerConfig, values).host == "127.0.0.1"
