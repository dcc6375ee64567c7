"""The assistant's part in `serve` and `gateway`, and `jaxserve moderate`."""

import asyncio
import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxserve.cli import terminal
from jaxserve.cli.flags import with_settings
from jaxserve.cli.settings import ConnectionFlags, checked
from jaxserve.engine.config import EngineConfig
from jaxserve.protocol import ConfigError, Overloaded

if TYPE_CHECKING:
    from jaxserve.assistant.audio.routes import Audio
    from jaxserve.assistant.config import Speech

logger = logging.getLogger("jaxserve")


def load_speech(settings: "Speech", audio: "Audio", values: Mapping[str, Any]) -> None:
    """Blocks. Only a transcriber loads JAX. `values` are the server's settings."""
    from jaxserve.media.extras import require
    from jaxserve.media.voice import Voice

    if settings.transcriber or settings.voices:
        require("av", "assistant", "speech", load=False)
    audio.voices = {name: Voice(_voice_file(given)) for name, given in settings.voices.items()}
    if settings.transcriber:
        if values.get("nnodes", 1) > 1 or values.get("simulate_devices"):
            raise ConfigError(
                "speech.transcriber cannot share a process with nnodes or simulate_devices; use a gateway"
            )
        from jaxserve.media.whisper.transcriber import WhisperTranscriber
        from jaxserve.runner import devices

        devices.reserve(values.get("gpu_memory_utilization", EngineConfig.gpu_memory_utilization))
        logger.info("Loading %s, to transcribe", settings.transcriber)
        audio.transcriber = WhisperTranscriber(settings.transcriber, settings.dtype, values.get("kernels", "auto"))


def _voice_file(given: str) -> Path:
    """A path, or a hub id followed by a path inside it."""
    if (path := Path(os.path.expanduser(given))).is_file():
        return path
    if len(parts := given.split("/", 2)) < 3 or given.startswith(("/", ".", "~")):
        raise ConfigError(f"the voice {given!r} is neither a file nor like rhasspy/piper-voices/FOLDER/NAME.onnx")
    from jaxserve.models import hub

    return hub.fetch("/".join(parts[:2]), None, [parts[2], f"{parts[2]}.json"]) / parts[2]


@with_settings(ConnectionFlags)
def moderate(
    file: Annotated[str, typer.Argument(metavar="FILE", help="JSON lines, CSV or Parquet with `text` and `labels`.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the place of every mistake.")] = False,
    **given: Any,
) -> None:
    """Count the false positives and misses of a server's safety checks on a labelled file."""
    from jaxserve.api.grpc.client import DEFAULT_ADDRESS, Connection
    from jaxserve.assistant import assistant_pb2 as pb
    from jaxserve.assistant.assistant_pb2_grpc import AssistantStub
    from jaxserve.assistant.safety import measure

    options, examples = dataclasses.asdict(checked(ConnectionFlags, given)), measure.read(file)
    connection = Connection(options.pop("server") or DEFAULT_ADDRESS, AssistantStub, **options)

    async def ask(body: str) -> str:
        while True:
            try:
                with connection.call("Moderate", pb.AssistantCall(json=body)) as call:
                    return (await call).json
            except Overloaded as error:
                await asyncio.sleep(error.retry_after)

    async def run() -> dict[str, measure.Tally]:
        try:
            return await measure.measure(examples, ask)
        finally:
            await connection.aclose()

    def share(wrong: list[str], of: int) -> str:
        return f"{len(wrong)} of {of}" + (f" ({len(wrong) / of:.1%})" if of else "")

    tallies = asyncio.run(run())
    if as_json:
        return terminal.write(
            json.dumps({name: dataclasses.asdict(each) for name, each in tallies.items()}, indent=1) + "\n"
        )
    rows = [(name, share(t.false_positives, t.negatives), share(t.misses, t.positives)) for name, t in tallies.items()]
    for row in [("check", "false positives", "misses"), *rows]:
        terminal.write(f"{row[0]:<28} {row[1]:<24} {row[2]}\n")
