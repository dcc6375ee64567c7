"""The Kafka worker, against the cluster that librdkafka has for tests: Kafka's protocol over TCP, on loopback."""

import asyncio
import contextlib
import json

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from jaxserve.batch.errors import JobStopped
from jaxserve.batch.kafka import KafkaWorker
from jaxserve.batch.settings import CallSettings, KafkaSettings, RowSettings
from jaxserve.batch.workers import BackendWorkers
from tests.batch.jobs import Seeded, answer, expected, numbered, row_seed
from tests.scripted import wait_until

REQUESTS, RESULTS, DEAD = "jaxserve-requests", "jaxserve-results", "jaxserve-dead-letters"


class Cluster:
    """It lives as long as its producer."""

    def __init__(self, folder):
        self.producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (broker,) = self.producer.list_topics(REQUESTS, 10).brokers.values()
        assert broker.host == "127.0.0.1"
        self.brokers, self.properties = f"{broker.host}:{broker.port}", folder / "kafka.properties"
        self.properties.write_text(
            "# quick\nsession.timeout.ms=3000\nheartbeat.interval.ms = 200\nmessage.max.bytes=2000\n"
        )

    def send(self, *messages):
        for key, value in messages:
            self.producer.produce(REQUESTS, value if isinstance(value, bytes) else json.dumps(value), key, partition=0)
        assert self.producer.flush(10) == 0

    def consumer(self, group):
        return contextlib.closing(
            Consumer({"bootstrap.servers": self.brokers, "group.id": group, "fetch.wait.max.ms": 10})
        )

    def read(self, topic):
        with self.consumer("reader") as consumer:
            partitions = [TopicPartition(topic, n, 0) for n in consumer.list_topics(topic, 10).topics[topic].partitions]
            count = sum(consumer.get_watermark_offsets(each, 10)[1] for each in partitions)
            consumer.assign(partitions)
            return consumer.consume(count, 20) if count else []

    def committed(self):
        with self.consumer("jaxserve") as consumer:
            return max(consumer.committed([TopicPartition(REQUESTS, 0)], 10)[0].offset, 0)

    def work(self, backend, until):
        worker = KafkaWorker(
            KafkaSettings(brokers=self.brokers, kafka_properties=str(self.properties)), RowSettings(), 10
        )

        async def main():
            task = asyncio.create_task(worker.run(BackendWorkers(backend, "final", RowSettings(), CallSettings())))
            while not (await asyncio.wait([task], timeout=0.02))[0]:
                if until(worker):
                    task.cancel()
                    return await asyncio.wait([task])
            task.result()

        asyncio.run(main())


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_results_are_keyed_by_request_id_and_bad_messages_are_dead_letters(cluster):
    rows = numbered(60)
    line = {"custom_id": "openai", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}
    bad = {
        b"\xff": "not UTF-8",
        b"{oops": "not valid JSON",
        b'{"prompt": "NAN"}': "no finite logit",
        b'{"prompt": "a", "text": 1}': "clashes",
        b'{"prompt": "a", "k": "%b"}' % (b"x" * 1850): "larger than the topic",
    }
    cluster.send(
        *((None, row) for row in rows), ("key", {"prompt": "a"}), (None, line), *((None, each) for each in bad)
    )
    cluster.work(Seeded(), lambda worker: worker.results + worker.dead_letters == 67)
    results = {message.key().decode(): json.loads(message.value()) for message in cluster.read(RESULTS)}
    assert results.pop("key")["text"] == answer(row_seed("key"), "a")
    assert results.pop("openai")["response"]["body"]["choices"][0]["text"] == answer(row_seed("openai"), "a")
    assert results == {row["id"]: row for row in expected(rows)}
    letters = sorted(cluster.read(DEAD), key=lambda message: dict(message.headers())["source"])
    for offset, (letter, (value, cause)) in enumerate(zip(letters, bad.items(), strict=True), 62):
        assert dict(letter.headers())["error"].decode().startswith(f"{REQUESTS}:0:{offset}: ")
        assert cause.encode() in dict(letter.headers())["error"]
        assert letter.value() == (value if len(value) < 100 else None)
    assert cluster.committed() == 67


@pytest.mark.slow
def test_no_offset_is_committed_past_a_request_without_a_result(cluster):
    rows, backend = numbered(12), Seeded()

    async def tokenize(prompt, tokenize=backend.tokenize):
        if prompt == rows[5]["prompt"]:
            await asyncio.sleep(1.5)  # longer than between two commits
            backend.closed = True
        return await tokenize(prompt)

    backend.tokenize = tokenize
    cluster.send(*((None, row) for row in rows))
    with pytest.raises(JobStopped):
        cluster.work(backend, lambda _: False)
    assert (cluster.committed(), len(cluster.read(RESULTS)), cluster.read(DEAD)) == (5, 11, [])
    cluster.work(Seeded(), lambda worker: worker.results == 7)
    messages = cluster.read(RESULTS)
    assert (len(messages), len({(message.key(), message.value()) for message in messages})) == (18, 12)
    assert cluster.committed() == 12


@pytest.mark.slow
def test_the_command_loses_no_request_to_kill_9(cluster, spawn):
    cluster.send(*((None, row) for row in numbered(3000)))
    command = ("kafka", 0.01, "--brokers", cluster.brokers, "--kafka-properties", cluster.properties)
    first = spawn(*command, module="tests.batch.jobs")
    wait_until(lambda: cluster.committed() > 0)
    first.kill()
    assert cluster.committed() < 3000
    second = spawn(*command, module="tests.batch.jobs")
    wait_until(lambda: cluster.committed() == 3000, 60)
    second.terminate()
    assert second.finish() == 0
    results = {message.value() for message in cluster.read(RESULTS)}
    assert sorted(map(json.loads, results), key=lambda row: row["k"]) == expected(numbered(3000))
