"""A worker that takes requests from one Kafka topic, and writes their results to another.

An offset is committed only when the broker has acknowledged the result of that message and of all before it. After a
crash some results are written twice, with the same key and the same bytes.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxserve.batch import output
from jaxserve.batch.errors import JobStopped
from jaxserve.batch.reading.records import Fault, Record
from jaxserve.batch.rows import EXTRAS, OUTPUTS, Columns, Result, Row, is_openai
from jaxserve.batch.settings import KafkaSettings, RowSettings
from jaxserve.batch.storage import aside
from jaxserve.batch.workers import BackendWorkers
from jaxserve.protocol import ConfigError, InvalidRequest, checks

POLL_SECONDS = 0.05
FULL_SECONDS = 1.0  # before pausing, which drops the messages that were fetched ahead
COMMIT_MILLISECONDS = 1000
MAX_UNCOMMITTED = 100_000  # messages behind a slow one

logger = logging.getLogger("jaxserve")


@dataclass
class _Partition:
    offsets: deque[int] = field(default_factory=deque)  # taken, and not yet stored for committing
    written: set[int] = field(default_factory=set)
    tasks: set[asyncio.Task[None]] = field(default_factory=set)


class KafkaWorker:
    def __init__(self, settings: KafkaSettings, rows: RowSettings, max_outage: float) -> None:
        """It connects in `run`."""
        self._kafka, self._settings, self._max_outage = _library(), settings, max_outage
        self._properties = _properties(settings.brokers, settings.kafka_properties)
        self._columns = {kind: Columns(rows) for kind in (False, True)}
        self._columns[True].openai = True
        self._partitions: dict[int, _Partition] = {}
        self._revoked: list[int] = []
        self._paused = False
        self.results = self.dead_letters = self._count = 0

    async def run(self, workers: BackendWorkers) -> None:
        """Until it is cancelled."""
        with self._clients():
            await aside(self._check_topics)
            await workers.start()
            await workers.check(False)
            self._tasks, self._pump = {kind: workers.task(kind) for kind in (False, True)}, workers.pump()
            self._consumer.subscribe([self._settings.requests], on_revoke=self._revoke, on_lost=self._revoke)
            logger.info("Reading %s, and writing %s", self._settings.requests, self._settings.results)
            try:
                async with asyncio.TaskGroup() as group:
                    while True:
                        await self._turn(group)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    @contextlib.contextmanager
    def _clients(self) -> Iterator[None]:
        kafka, shared = self._kafka, self._properties | {"logger": logging.getLogger("jaxserve.kafka")}
        quiet = {"log_level": 3}  # it warns of each property that is meant for the other client
        consuming = {"auto.offset.reset": "earliest", "auto.commit.interval.ms": COMMIT_MILLISECONDS}
        fixed = {"group.id": self._settings.group, "enable.auto.commit": True, "enable.auto.offset.store": False}
        patience = {"message.timeout.ms": int(min(max(self._max_outage, 1) * 1000, 2**31 - 1))}
        try:
            self._producer = kafka.Producer(quiet | patience | shared | {"enable.idempotence": True})
            self._consumer = kafka.Consumer(quiet | consuming | shared | fixed)
        except kafka.KafkaException as error:
            raise ConfigError(f"Kafka's client refuses its properties: {error.args[0].str()}") from None
        try:
            yield
        except kafka.KafkaException as error:
            raise JobStopped(f"Kafka at {self._settings.brokers} failed: {error.args[0].str()}") from None
        finally:
            self._producer.flush(2)
            self._consumer.close()  # commits what was stored

    def _check_topics(self) -> None:
        for topic in (self._settings.requests, self._settings.results, self._settings.dead_letters):
            error = self._producer.list_topics(topic, min(max(self._max_outage, 1), 30)).topics[topic].error
            if error and error.code() != self._kafka.KafkaError.LEADER_NOT_AVAILABLE:  # which is being created
                raise ConfigError(f"cannot use the topic {topic!r}: {error.str()}; create it")

    async def _turn(self, group: asyncio.TaskGroup) -> None:
        await self._wait_for_room()
        messages = await aside(self._consumer.consume, max(self._room(), 1), POLL_SECONDS)
        self._producer.poll(0)
        while self._revoked:  # their next owner repeats what is unfinished
            for task in self._partitions.pop(self._revoked.pop(), _Partition()).tasks:
                task.cancel()
        owned = {each.partition for each in self._consumer.assignment()} if messages else set()
        for message in messages:
            if error := message.error():
                if error.fatal() or "AUTHORIZATION" in error.name():
                    raise self._kafka.KafkaException(error)
                logger.warning("Kafka: %s", error.str())
            elif message.partition() in owned:
                partition = self._partitions.setdefault(message.partition(), _Partition())
                partition.offsets.append(message.offset())
                partition.tasks.add(task := group.create_task(self._handle(message, partition)))
                task.add_done_callback(partition.tasks.discard)

    def _room(self) -> int:
        if sum(len(each.offsets) for each in self._partitions.values()) > MAX_UNCOMMITTED:
            return 0
        return 2 * self._pump.width - sum(len(each.tasks) for each in self._partitions.values())

    async def _wait_for_room(self) -> None:
        """A worker that stays full pauses its partitions and polls on, or its group would take it for dead."""
        end = time.monotonic() + FULL_SECONDS
        while (full := self._room() <= 0) and time.monotonic() < end:
            await asyncio.sleep(POLL_SECONDS / 5)
            self._producer.poll(0)
        if full or self._paused:
            (self._consumer.pause if full else self._consumer.resume)(self._consumer.assignment())
        self._paused = full

    def _revoke(self, _: Any, partitions: list[Any]) -> None:
        """Called inside `consume`, in its thread."""
        self._consumer.resume(partitions)  # or one would still be paused if it came back
        self._revoked += [each.partition for each in partitions]

    async def _handle(self, message: Any, partition: _Partition) -> None:
        record, row, openai = self._read(message)
        (result,) = await self._pump.run(self._tasks[openai], [row])
        error = result.columns["error"]
        fault = error["message"] if isinstance(error, dict) else error
        if not fault and not await self._write(self._settings.results, row.id, self._line(record, result, openai)):
            fault = f"{row.where}: its result is larger than the topic {self._settings.results} takes"
        if fault:
            headers = {"error": fault, "id": row.id, "source": row.where}
            topic, key = self._settings.dead_letters, message.key()
            if not await self._write(
                topic, key or row.id, message.value(), [*(message.headers() or ()), *headers.items()]
            ):
                await self._write(topic, row.id, None, headers)
        self.results, self.dead_letters = self.results + (not fault), self.dead_letters + bool(fault)
        partition.written.add(message.offset())
        while partition.offsets and partition.offsets[0] in partition.written:
            partition.written.remove(offset := partition.offsets.popleft())
            if message.partition() not in self._revoked:
                with contextlib.suppress(self._kafka.KafkaException):  # it has just been given to another worker
                    place = self._kafka.TopicPartition(message.topic(), message.partition(), offset + 1)
                    self._consumer.store_offsets(offsets=[place])

    def _read(self, message: Any) -> tuple[Record, Row, bool]:
        """A request's id is its `id` or `custom_id`, or else its key, or else its place in the topic."""
        place, openai = f"{message.topic()}:{message.partition()}:{message.offset()}", False
        try:
            name = checks.text("the key", (message.key() or b"").decode(), 1024) or place
        except (UnicodeDecodeError, InvalidRequest):
            name = place
        try:
            record = Record(0, (message.value() or b"").decode("utf-8-sig").strip())
            values = record.values()
            if not (openai := is_openai(values)):
                self._check_names(self._columns[False].split(tuple(values)).passing)
        except UnicodeDecodeError:
            record = Record(0, Fault("the message is not UTF-8"))
        except (InvalidRequest, ConfigError) as error:
            record = Record(0, Fault(str(error)))
        self._count += 1
        row = self._columns[openai].row(self._count, record, name)
        row.where = place
        return record, row, openai

    def _check_names(self, passing: dict[str, str]) -> None:
        own = {*OUTPUTS[self._columns[False].settings.task], *EXTRAS.values()}
        if clash := next((name for name in passing if name.strip().lower() in own), None):
            raise InvalidRequest(f"the field {clash!r} clashes with the result's; rename it")

    def _line(self, record: Record, result: Result, openai: bool) -> bytes:
        return output.json_lines([result], (), self._columns[openai], None if openai else [record]).rstrip()

    async def _write(self, topic: str, key: Any, value: bytes | None, headers: Any = None) -> bool:
        """Returns when the broker has it, or with False if it is too large."""
        delivered: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def report(error: Any, _: Any) -> None:
            if not delivered.done():
                delivered.set_result(error)

        while True:
            try:
                self._producer.produce(topic, value, key, headers=headers, on_delivery=report)
                break
            except BufferError:
                await asyncio.sleep(POLL_SECONDS)
            except self._kafka.KafkaException as refusal:
                report(refusal.args[0], None)
                break
        if (error := await delivered) and error.code() != self._kafka.KafkaError.MSG_SIZE_TOO_LARGE:
            raise self._kafka.KafkaException(error)
        return not error


def producer(brokers: str, properties: str | None, settings: dict[str, Any]) -> Any:
    """`properties` is a file, which overrides `settings`."""
    kafka, log = _library(), {"logger": logging.getLogger("jaxserve.kafka"), "log_level": 3}
    try:
        return kafka.Producer(log | settings | _properties(brokers, properties))
    except kafka.KafkaException as error:
        raise ConfigError(f"Kafka's client refuses its properties: {error.args[0].str()}") from None


def _library() -> Any:
    try:
        import confluent_kafka
    except ImportError:
        raise ConfigError('Kafka needs confluent-kafka; in the checkout, run: pip install ".[kafka]"') from None
    return confluent_kafka


def _properties(brokers: str, path: str | None) -> dict[str, str]:
    found = {"bootstrap.servers": brokers}
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig").splitlines() if path else []
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            name, equals, value = line.partition("=")
            if not equals:  # it is not quoted, since it could be a password
                raise ConfigError(f"{path}, line {number}: expected name=value")
            found[name.strip()] = value.strip()
    return found
