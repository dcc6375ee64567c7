"""The admin calls from Python."""

import json
import os
from types import SimpleNamespace
from typing import Any, Self

import grpc

from jaxserve.api.grpc.client import DEFAULT_ADDRESS, Connection
from jaxserve.fleet import fleet_pb2 as wire
from jaxserve.protocol import blocking, checks, limits

Json = dict[str, Any]
Path = str | os.PathLike[str]


class AdminClient:
    """For the server whose gRPC port is at `address`, with one of its `admin_keys`. TLS is set as for `Client`.

    Each call blocks until the change is made, and returns the server's JSON. Paths are the server's. docs/admin.md
    has the rules.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str, tls: bool = False, ca_file: Path | None = None
    ) -> None:
        self._connection = Connection(address, _stub, api_key=api_key, tls=tls, ca_file=ca_file)

    def status(self) -> Json:
        return self._call("Status", wire.AdminRequest())

    def reload(self) -> Json:
        """Reads the policy file now."""
        return self._call("Reload", wire.AdminRequest())

    def clear_cache(self) -> Json:
        """Empties a gateway's response cache."""
        return self._call("ClearCache", wire.AdminRequest())

    def adapters(self) -> list[Json]:
        """Those of every tenant."""
        return self._call("ListAdapters", wire.AdminRequest())["adapters"]

    def load_adapter(self, name: str, path: Path, *, model: str = "", tenant: str = "", replace: bool = False) -> Json:
        """`model` is needed only if the server has several. With `tenant`, no one else can see or use the adapter."""
        texts = _texts(name=name, path=path, model=model, tenant=tenant)
        return self._call("LoadAdapter", wire.LoadAdapterRequest(**texts, replace=checks.flag("replace", replace)))

    def unload_adapter(self, name: str) -> Json:
        """Returns once its running requests have ended."""
        return self._call("UnloadAdapter", wire.UnloadAdapterRequest(**_texts(name=name)))

    def update_weights(self, path: Path, *, model: str = "") -> Json:
        """If the checkpoint cannot be used, this raises and the old weights serve on."""
        return self._call("UpdateWeights", wire.UpdateWeightsRequest(**_texts(path=path, model=model)))

    def sleep(self) -> Json:
        """Frees the server's device memory. It takes no requests until `wake`."""
        return self._call("Sleep", wire.AdminRequest())

    def wake(self) -> Json:
        return self._call("Wake", wire.AdminRequest())

    def close(self) -> None:
        blocking.run(self._connection.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, message: Any) -> Json:
        async def call() -> Json:
            with self._connection.call(method, message) as reply:
                return json.loads((await reply).json)

        return blocking.run(call())


def _texts(**given: Any) -> dict[str, Any]:
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    return {name: checks.text(name, value, limits.MAX_PROMPT_CHARS) for name, value in plain.items()}


def _stub(channel: grpc.aio.Channel) -> Any:
    service = wire.DESCRIPTOR.services_by_name["Admin"]
    codecs = (lambda message: message.SerializeToString()), wire.AdminResponse.FromString
    return SimpleNamespace(
        **{rpc.name: channel.unary_unary(f"/{service.full_name}/{rpc.name}", *codecs) for rpc in service.methods}
    )
