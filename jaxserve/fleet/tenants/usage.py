"""One record for each request that was admitted, written to a file or to Kafka by a thread of its own."""

import json
import logging
import os
import re
import sys
import threading
import time
import uuid
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, Protocol

from jaxserve.batch import kafka
from jaxserve.protocol import ConfigError, Event

FORMAT = 1
MAX_WAITING = 200_000  # records, while the sink is out
RETRY_SECONDS, KAFKA_SECONDS = 1.0, 30.0

Outcome = Literal["finished", "abandoned", "failed"]

logger = logging.getLogger("jaxserve")


@dataclass
class Usage:
    tenant: str
    request_id: str
    model: str
    task: str
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cached_response: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def add(self, event: Event) -> None:
        self.completion_tokens += len(event.token_ids)
        self.cached_tokens = event.num_cached_tokens
        if origin := event.origin:
            self.model, self.cached_response = origin.model, origin.cached_response
            self.prompt_tokens = len(origin.prompt_token_ids) or self.prompt_tokens

    def to_json(self) -> bytes:
        return json.dumps(vars(self)).encode()


class Sink(Protocol):
    def send(self, records: list[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
        """Takes each record with its tenant, and blocks. Returns those that it could not write, or raises `OSError`."""
        ...


class UsageLog:
    def __init__(self, where: str | None = None, kafka_properties: str | None = None) -> None:
        self.on, self.dropped = where is not None, 0
        self._waiting: deque[tuple[str, bytes]] = deque()
        self._woken, self._closing = threading.Event(), False
        if kafka_properties is not None and not (where or "").startswith("kafka://"):
            raise ConfigError("usage_kafka_properties needs --usage-log kafka://HOST:PORT/TOPIC")
        if where is not None:
            sink = _Kafka(where, kafka_properties) if "://" in where else _File(where)
            self._thread = threading.Thread(target=self._main, args=(sink,), name="jaxserve-usage", daemon=True)
            self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def write(self, usage: Usage, outcome: Outcome) -> None:
        if not self.on:
            return
        head = {"format": FORMAT, "time": datetime.now(UTC).isoformat(timespec="milliseconds"), "outcome": outcome}
        record = json.dumps(head | vars(usage))
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append((usage.tenant, record.encode()))
            self._woken.set()
        else:
            self._give_up(record)

    def close(self, seconds: float) -> None:
        """Blocks."""
        if self.on:
            self._closing = True
            self._woken.set()
            self._thread.join(seconds)
            for _, record in list(self._waiting):
                self._give_up(record.decode())

    def _give_up(self, record: str) -> None:
        self.dropped += 1
        logger.error("this usage record could not be written: %s", record)

    def _main(self, sink: Sink) -> None:
        failing = False
        while self._waiting or not self._closing:
            self._woken.wait(RETRY_SECONDS)
            self._woken.clear()
            if not (records := [self._waiting[index] for index in range(min(len(self._waiting), 1000))]):
                continue
            try:
                unsent, cause = sink.send(records), "it did not take them"
            except OSError as error:
                unsent, cause = records, error.strerror or ""
            for _ in records:
                self._waiting.popleft()
            self._waiting.extendleft(reversed(unsent))
            if unsent and not failing:
                logger.error("usage records are held back, since their log cannot be written: %s", cause)
            if failing := bool(unsent):
                time.sleep(RETRY_SECONDS)
            elif self._waiting or self._closing:
                self._woken.set()


class _File:
    """It is opened for each write, so that it can be rotated by renaming, and several servers can append to it."""

    def __init__(self, path: str) -> None:
        self._path, self._torn = os.path.expanduser(path), False
        try:
            self.send([])
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot write the usage log {path}: {getattr(error, 'strerror', error)}") from None

    def send(self, records: list[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
        data = b"\n" * self._torn + b"".join(record + b"\n" for _, record in records)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        file = os.dup(sys.stdout.fileno()) if self._path == "-" else os.open(self._path, flags, 0o600)
        try:
            written = data[: os.write(file, data)]
        finally:
            os.close(file)
        whole, self._torn = written.count(b"\n") - self._torn, bool(written) and not written.endswith(b"\n")
        return records[max(whole, 0) :]


class _Kafka:
    def __init__(self, url: str, properties: str | None) -> None:
        if not (match := re.fullmatch(r"kafka://([^/\s]+)/([\w.-]{1,249})", url)):
            raise ConfigError("usage_log must be a file, `-`, or kafka://HOST:PORT[,HOST:PORT...]/TOPIC")
        settings = {"enable.idempotence": True, "message.timeout.ms": int(1000 * KAFKA_SECONDS)}
        self._producer, self._topic = kafka.producer(match[1], properties, settings), match[2]

    def send(self, records: list[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
        unsent = dict(enumerate(records))
        for index, (tenant, record) in enumerate(records):
            try:
                self._producer.produce(
                    self._topic, record, tenant, on_delivery=lambda error, _, i=index: error or unsent.pop(i)
                )
            except Exception:  # the queue is full, or the topic is unknown
                break
        self._producer.flush()
        return list(unsent.values())
