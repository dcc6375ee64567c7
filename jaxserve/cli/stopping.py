"""How a long command ends: on a signal, or on an error that has an exit status of its own."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator
from typing import Any

from jaxserve.batch.errors import EXIT_STATUSES, JobStopped

logger = logging.getLogger("jaxserve")


@contextlib.contextmanager
def stoppable(advice: str, *, usual: bool = False) -> Iterator[None]:
    """Gives each way of stopping its exit status. A signal is the `usual` end of a worker."""
    received = []

    def interrupt(number: int, _: Any) -> None:
        received.append(number)
        raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        logger.warning("stopped by a signal; %s", advice)
        sys.exit(0 if usual else 128 + (received or [signal.SIGINT])[0])
    except tuple(EXIT_STATUSES) as error:
        logger.error("%s%s", error, f"; {advice}" * isinstance(error, JobStopped))
        sys.exit(next(status for kind, status in EXIT_STATUSES.items() if isinstance(error, kind)))
    finally:
        signal.signal(signal.SIGTERM, earlier)
