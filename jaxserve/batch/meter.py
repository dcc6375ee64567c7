"""Shows how far a job is: as a bar on a terminal, and else as a line of the log now and then."""

import asyncio
import logging
import sys
import time

from tqdm import tqdm

from jaxserve.batch.journal import Journal
from jaxserve.batch.progress import BatchStatus, Counts

BAR_SECONDS, LINE_SECONDS = 0.25, 10.0
_BAR = "{percentage:3.0f}%|{bar}| {desc}"

logger = logging.getLogger("jaxserve")


async def show(journal: Journal, rows: int) -> None:
    """Until it is cancelled."""
    began, to_do = time.monotonic(), sum(journal.to_do)

    def line(*, brief: bool = False) -> str:
        fresh, seconds = journal.fresh, time.monotonic() - began
        left = tqdm.format_interval((to_do - fresh.done) * seconds / fresh.done) if fresh.done else "?"
        counts, tokens = journal.counts, (fresh.prompt_tokens + fresh.completion_tokens) / max(seconds, 1e-9)
        if brief:  # for 80 columns
            return f"{left} left, {tokens:,.0f} tokens/s, {counts.done:,} rows, {counted(counts.errors, 'error')}"
        return f"{counts.done:,}/{rows:,} rows, {counted(counts.errors, 'error')}, {speed(fresh, seconds)}, {left} left"

    if not sys.stderr or not sys.stderr.isatty():
        while True:
            await asyncio.sleep(LINE_SECONDS)
            logger.info("%s", line())
    with tqdm(total=rows, initial=journal.counts.done, bar_format=_BAR, leave=False, dynamic_ncols=True) as bar:
        while True:
            await asyncio.sleep(BAR_SECONDS)
            bar.n = journal.counts.done
            bar.set_description_str(line(brief=True))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def speed(counts: Counts, seconds: float) -> str:
    rates = (tokens / max(seconds, 1e-9) for tokens in (counts.prompt_tokens, counts.completion_tokens))
    return "{:,.0f} prompt and {:,.0f} output tokens/s".format(*rates)


def summary(status: BatchStatus) -> str:
    rows = f"{status.done:,} of {status.rows:,} rows, {counted(status.errors, 'error')}"
    output = f"{'at most ' * (status.state == 'checked')}{status.completion_tokens:,}"
    return f"{status.state}: {rows}; {status.prompt_tokens:,} prompt and {output} output tokens"
