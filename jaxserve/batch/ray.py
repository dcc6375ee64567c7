"""Runs a job's rows on Ray Data, with an engine per actor.

Only this process reads the input and writes the output, so the cluster needs no shared storage. The dataset is a list
of tickets. An actor exchanges a ticket for rows at a mailbox, and gets the same rows if Ray retries it elsewhere.
"""

import asyncio
import contextlib
import logging
import math
import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from jaxserve.batch.errors import JobStopped
from jaxserve.batch.pump import Strikes
from jaxserve.batch.rows import Result, Row
from jaxserve.batch.settings import CallSettings, RaySettings, RowSettings
from jaxserve.batch.stage import Stage
from jaxserve.batch.supervised import Opener
from jaxserve.protocol import ConfigError, JaxserveError, ModelInfo
from jaxserve.protocol.window import WINDOW_PER_SEQUENCE

CALLS_PER_ACTOR = 2  # so that one piece's last rows run beside the next one's first

logger = logging.getLogger("jaxserve")


class RayWorkers:
    def __init__(self, opener: Opener, rows: RowSettings, calls: CallSettings, settings: RaySettings) -> None:
        try:
            import ray
            import ray.data
        except ImportError:
            raise ConfigError('--ray needs Ray Data; in the checkout, run: pip install ".[ray]"') from None
        self._ray: Any = ray
        self._arguments, self._settings = (opener, rows, calls), settings
        self._own_connection = False

    async def start(self) -> ModelInfo:
        """One engine loads ahead of the pool, to refuse what cannot run and to tell the fingerprint."""
        with _cluster_errors(self._ray):
            await asyncio.to_thread(self._connect)
            resources = dict(self._resources)
            self._options = {"num_cpus": resources.pop("CPU", 0), "num_gpus": resources.pop("GPU", 0)}
            self._options["resources"] = resources
            logger.info("Starting %d engines on Ray, each with %s", self._count, self._resources)
            self._trial = self._ray.remote(_Trial).options(**self._options, max_restarts=-1, max_task_retries=3)
            self._trial = self._trial.remote(*self._arguments)
            self._info: ModelInfo = _unwrapped(await self._trial.info.remote())
        return self._info

    async def check(self, openai: bool) -> int:
        with _cluster_errors(self._ray):
            _unwrapped(await self._trial.check.remote(openai))
            self._ray.kill(self._trial)
        self._openai = openai
        return (CALLS_PER_ACTOR * self._count + 2) * WINDOW_PER_SEQUENCE * self._info.max_num_seqs

    async def run(
        self, blocks: AsyncIterator[list[Row]], sizes: list[int], strikes: Strikes, done: Callable[[Result], None]
    ) -> None:
        calls = CALLS_PER_ACTOR * self._count
        size = min(WINDOW_PER_SEQUENCE * self._info.max_num_seqs, math.ceil(sum(sizes) / (2 * calls)) or 1)
        tickets, room = sum(math.ceil(each / size) for each in sizes), asyncio.Semaphore(2 * calls + 2)
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(self._ray.get_runtime_context().get_node_id(), soft=True)
        mailbox = (
            self._ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here, max_concurrency=10**5).remote()
        )

        async def feed() -> None:
            sent = 0
            async for rows in blocks:
                for start in range(0, len(rows), size):
                    if (sent := sent + 1) > tickets:
                        raise JobStopped("saved results disappeared while the job ran")
                    await room.acquire()
                    await mailbox.put.remote(pickle.dumps(rows[start : start + size]))
            for _ in range(tickets - sent):
                await mailbox.put.remote(pickle.dumps([]))

        async def collect() -> None:
            async for ticket, reply in _from_thread(lambda: self._replies(mailbox, tickets)):
                for result in _unwrapped(pickle.loads(reply)):
                    done(result)
                mailbox.forget.remote(ticket)
                room.release()

        try:
            with _cluster_errors(self._ray):
                try:
                    async with asyncio.TaskGroup() as group:
                        group.create_task(feed())
                        group.create_task(collect())
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
        finally:
            with contextlib.suppress(Exception):
                self._ray.kill(mailbox)  # which ends the dataset too

    def close(self) -> None:
        if self._own_connection:
            self._ray.shutdown()

    def _connect(self) -> None:
        ray, settings = self._ray, self._settings
        if not ray.is_initialized():
            try:
                ray.init(settings.ray, logging_level=logging.WARNING)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise ConfigError(f"cannot join the Ray cluster at {settings.ray}: {error}") from None
            self._own_connection = True
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # its errors are raised as well
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._resources = dict(settings.ray_resources or _default_resources(nodes, settings.ray_workers))
        wanted = {name: amount for name, amount in self._resources.items() if amount}
        fitting = sum(
            min((int(node.get(name, 0) / each) for name, each in wanted.items()), default=1) for node in nodes
        )
        if not fitting:
            logger.warning("No node of the cluster has %s; waiting for one that has", self._resources)
        self._count = settings.ray_workers or max(fitting, 1)

    def _replies(self, mailbox: Any, tickets: int) -> Iterator[tuple[int, bytes]]:
        if not tickets:
            return
        data, count = self._ray.data, min(self._count, tickets)
        dataset = data.from_items(list(range(tickets)), override_num_blocks=tickets)
        dataset.context.enable_progress_bars = False
        pool = data.ActorPoolStrategy(
            min_size=1,  # so that it goes on with whatever nodes are left
            max_size=count,
            initial_size=count,
            max_tasks_in_flight_per_actor=CALLS_PER_ACTOR,
            max_concurrent_calls_per_actor=CALLS_PER_ACTOR,
            enable_true_multi_threading=True,
        )
        arguments = (mailbox, *self._arguments, self._openai)
        dataset = dataset.map_batches(
            _Worker, batch_size=1, batch_format="pyarrow", compute=pool, fn_constructor_args=arguments, **self._options
        )
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from zip(batch["ticket"].to_pylist(), batch["reply"].to_pylist(), strict=True)


class _Trial:
    def __init__(self, *arguments: Any) -> None:
        self._stage = Stage(*arguments)

    def info(self) -> ModelInfo | JaxserveError:
        return _wrapped(self._stage.info)

    def check(self, openai: bool) -> ModelInfo | JaxserveError:
        self._stage.openai = openai
        checked = _wrapped(self._stage.start)
        self._stage.close()
        return checked


class _Mailbox:
    def __init__(self) -> None:
        self._pieces: asyncio.Queue[bytes] = asyncio.Queue()
        self._taken: dict[int, asyncio.Future[bytes] | None] = {}

    async def put(self, piece: bytes) -> None:
        self._pieces.put_nowait(piece)

    async def take(self, ticket: int) -> bytes:
        if ticket not in self._taken:
            self._taken[ticket] = asyncio.ensure_future(self._pieces.get())
        return await asyncio.shield(piece) if (piece := self._taken[ticket]) else pickle.dumps([])

    async def forget(self, ticket: int) -> None:
        self._taken[ticket] = None


class _Worker:
    def __init__(self, mailbox: Any, *arguments: Any) -> None:
        self._mailbox, self._stage = mailbox, Stage(*arguments)

    def __call__(self, batch: Any) -> Any:
        import pyarrow
        import ray

        def reply(ticket: int) -> bytes:
            return pickle.dumps(_wrapped(self._stage.run, pickle.loads(ray.get(self._mailbox.take.remote(ticket)))))

        tickets = batch["item"].to_pylist()
        return pyarrow.table({"ticket": tickets, "reply": [reply(ticket) for ticket in tickets]})


def _default_resources(nodes: list[dict[str, float]], workers: int | None) -> dict[str, float]:
    if any(node.get("GPU") for node in nodes):
        return {"GPU": 1}
    name = "TPU" if any(node.get("TPU") for node in nodes) else "CPU"
    amounts = [node[name] for node in nodes if node.get(name)] or [1]
    share = min(amounts) / math.ceil((workers or 1) / len(amounts))
    return {name: math.floor(share) or math.floor(share * 100) / 100}


def _wrapped(function: Callable[..., Any], *args: Any) -> Any:
    """An error travels as a value, since Ray would bury its message in tracebacks."""
    try:
        return function(*args)
    except JaxserveError as error:
        return error


def _unwrapped(value: Any) -> Any:
    if isinstance(value, JaxserveError):
        raise value
    return value


@contextlib.contextmanager
def _cluster_errors(ray: Any) -> Iterator[None]:
    try:
        yield
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise JobStopped(f"the Ray cluster failed: {str(error).strip()[-1000:]}") from error


async def _from_thread(items: Callable[[], Iterator[Any]]) -> AsyncIterator[Any]:
    """Ray's iterator cannot be interrupted, so nobody waits for its thread."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def run() -> None:
        ending = None
        try:
            for item in items():
                loop.call_soon_threadsafe(queue.put_nowait, item)
        except Exception as error:
            ending = error
        loop.call_soon_threadsafe(queue.put_nowait, ending)

    threading.Thread(target=run, name="jaxserve-ray", daemon=True).start()
    while (item := await queue.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item
