"""A parallel map with a progress bar."""

import time
from collections.abc import Callable, Iterator, Sequence

from uqbench.util import progress, resources

_SERIAL_SECONDS = 0.25
"""How long items are processed in this process, to estimate the remaining time."""
_MIN_PARALLEL_SECONDS = 1.5
"""The remaining time above which starting worker processes is worthwhile."""


def parallel_map[Item, Output](
    function: Callable[[Item], Output],
    items: Sequence[Item],
    description: str,
    *,
    threads: int | None = None,
    most: int | None = None,
) -> Iterator[Output]:
    """Yield `function(item)` for each of `items`, in order, computed in parallel.

    function: called with one item. It must be picklable unless `threads` is set.
    items: the inputs.
    description: the label of the progress bar.
    threads: the number of threads to use instead of processes, for I/O-bound work.
    most: the maximum number of processes. The default is one for each usable core.
    """
    import joblib

    if threads:
        pool = joblib.Parallel(threads, backend="threading", return_as="generator")
    else:
        core_count = resources.count_usable_cores()
        pool = joblib.Parallel(min(most or core_count, core_count), return_as="generator")
    with progress.bar(description, len(items)) as advance:
        # Worker processes are slow to start, so the first items are processed serially.
        done_count = 0
        start_time = time.perf_counter()
        while done_count < len(items) and not threads:
            elapsed_seconds = time.perf_counter() - start_time
            remaining_seconds = elapsed_seconds / max(done_count, 1) * (len(items) - done_count)
            if elapsed_seconds > _SERIAL_SECONDS and remaining_seconds > _MIN_PARALLEL_SECONDS:
                break
            yield function(items[done_count])
            done_count += 1
            advance()
        chunk_size = 1 if threads else max(1, done_count // 2)
        chunks = [items[start : start + chunk_size] for start in range(done_count, len(items), chunk_size)]
        if not chunks:
            return
        for outputs in pool(joblib.delayed(_map_chunk)(function, chunk) for chunk in chunks):
            for output in outputs:
                advance()
                yield output


def _map_chunk[Item, Output](function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    return [function(item) for item in items]
