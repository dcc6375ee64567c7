"""The connection to Redis, which may be slow, full or gone."""

import asyncio
import contextlib
import functools
import hashlib
import logging
import uuid
from collections.abc import Coroutine, Sequence
from typing import Any
from urllib.parse import urlsplit

from jaxserve.protocol import ConfigError, Unavailable

PREFIX = "jaxserve:fleet:1:"  # the number is the format's version
QUICK_SECONDS, PATIENT_SECONDS = 0.5, 3.0  # for a call that a request can do without, and for one that it needs
BEAT_SECONDS, LEASE_SECONDS = 1.0, 5.0
MAX_CONNECTIONS = 64

# Every script starts with this. One clock serves all servers, so theirs need not agree.
CLOCK = "local time = redis.call('TIME'); local now = time[1] * 1000 + math.floor(time[2] / 1000)\n"
BEAT = """
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
return redis.call('ZCARD', KEYS[1])
"""

logger = logging.getLogger("jaxserve")


def key_of(tenant: str) -> str:
    """For a tenant's name inside a key."""
    return hashlib.sha256(tenant.encode()).hexdigest()[:32]


class Redis:
    def __init__(self, url: str) -> None:
        try:
            import redis.asyncio
            from redis.asyncio.retry import Retry
            from redis.backoff import NoBackoff
        except ImportError:
            raise ConfigError('--redis needs the redis package; in the checkout, run: pip install ".[redis]"') from None
        self._errors = redis.exceptions
        try:
            parts = urlsplit(url)
            if not parts.hostname or not parts.path.strip("/").replace("", "0").isdecimal() or parts.fragment:
                raise ValueError
            self._pool = redis.asyncio.ConnectionPool.from_url(url, protocol=2, retry=Retry(NoBackoff(), 0))
            self._pool.connection_kwargs |= {"socket_timeout": None}  # each call has a limit of its own
            self._idle: list[Any] = [self._pool.make_connection()]  # refuses an unknown option, and opens no socket
        except (ValueError, TypeError, redis.RedisError):  # its text could quote the password
            raise ConfigError(
                "redis must be redis://[USER:PASSWORD@]HOST[:PORT][/DB] (rediss:// for TLS); "
                "percent-encode any of / ? # @ [ ] in the password"
            ) from None
        self._turns = asyncio.Semaphore(MAX_CONNECTIONS)
        self._later: set[asyncio.Task[Any]] = set()
        self._trouble, self._name = "", uuid.uuid4().hex
        self.up = True
        self.servers = 1  # that shared it when it last answered

    async def need(self, script: str, keys: Sequence[str], *args: Any, seconds: float = PATIENT_SECONDS) -> Any:
        """Runs a script, or raises `Unavailable`."""
        given = (len(keys), *(PREFIX + key for key in keys), *args)
        try:
            async with asyncio.timeout(seconds):
                try:
                    return await self._command("EVALSHA", _sha(script), *given)
                except self._errors.NoScriptError:
                    return await self._command("EVAL", CLOCK + script, *given)
        except self._errors.ResponseError as error:
            full = isinstance(error, self._errors.OutOfMemoryError) or "maxmemory" in str(error)
            cause = "it is full" if full else f"it answered {str(error).split(', with args')[0][:100]!r}"
        except self._errors.AuthenticationError:
            cause, self.up = "it refused the password", False
        except (self._errors.RedisError, OSError) as error:
            cause, self.up = "it is too slow" if isinstance(error, TimeoutError) else "it cannot be reached", False
        if cause != self._trouble:
            logger.warning("Redis cannot be used: %s. Limits are local, and calls that store anything fail", cause)
        self._trouble = cause
        raise Unavailable(
            f"this call needs the servers' shared store, and {cause}; retry, or send it with no idempotency key and "
            "with `store` false"
        )

    async def wish(self, script: str, keys: Sequence[str], *args: Any) -> Any:
        """Runs a script, or returns None. While Redis is down, that takes no time."""
        if self.up:
            with contextlib.suppress(Unavailable):
                return await self.need(script, keys, *args, seconds=QUICK_SECONDS)
        return None

    def later(self, call: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Runs a call that nobody has to wait for."""
        self._later.add(task := asyncio.create_task(call))
        task.add_done_callback(self._later.discard)
        return task

    async def beat(self) -> None:
        """Counts the servers, and finds out that Redis is back."""
        with contextlib.suppress(Unavailable):
            self.servers = await self.need(BEAT, ["servers"], self._name, 2000 * LEASE_SECONDS, seconds=QUICK_SECONDS)
            if not self.up:
                logger.info("Redis answers again")
                self.up, self._trouble = True, ""

    async def warn_of_eviction(self) -> None:
        with contextlib.suppress(self._errors.RedisError, OSError):
            async with asyncio.timeout(PATIENT_SECONDS):
                memory = (await self._command("INFO", "memory")).split()
            if b"maxmemory:0" not in memory and b"maxmemory_policy:noeviction" not in memory:
                logger.warning("when it is full, this Redis drops stored streams; set its maxmemory-policy noeviction")

    async def close(self) -> None:
        if self._later:
            await asyncio.wait(self._later, timeout=QUICK_SECONDS)
        await self.wish("redis.call('ZREM', KEYS[1], ARGV[1])", ["servers"], self._name)
        with contextlib.suppress(self._errors.RedisError, OSError):
            async with asyncio.timeout(QUICK_SECONDS):
                await asyncio.gather(*(connection.disconnect() for connection in self._idle))

    async def _command(self, *words: Any) -> Any:
        """On a bare connection, without the overhead of the package's client and pool."""
        async with self._turns:
            connection = self._idle.pop() if self._idle else self._pool.make_connection()
            try:
                try:
                    stale = connection.is_connected and await connection.can_read()
                except self._errors.ConnectionError:  # Redis has closed it meanwhile
                    stale = True
                if stale:
                    await connection.disconnect(nowait=True)
                await connection.send_command(*words, check_health=False)
                return await connection.read_response()
            except BaseException as error:
                if not isinstance(error, self._errors.ResponseError):  # or the next call would get this one's reply
                    await connection.disconnect(nowait=True)
                raise
            finally:
                self._idle.append(connection)


@functools.cache
def _sha(script: str) -> str:
    return hashlib.sha1((CLOCK + script).encode(), usedforsecurity=False).hexdigest()
