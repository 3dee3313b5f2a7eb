"""Processing images on a thread pool, which scales because Pillow and NumPy release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from joblib import cpu_count

MAX_THREADS = 8
"""The thread count is capped, because each thread may hold a few hundred megabytes of pixels."""


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    get_lookahead: Callable[[Result], int] = lambda _: 0,
) -> Iterator[Result]:
    """Map `function` over `items` lazily, on threads.

    `Executor.map` would consume all items at once, and joblib would keep all results. One item per thread
    is pending, or as many as `get_lookahead` returns for the latest result if that is more.
    """
    core_count, pending, lookahead = cpu_count(), deque[Future[Result]](), 0
    thread_count = min(core_count, max(4, core_count // 2), MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            while len(pending) >= max(thread_count, lookahead):
                lookahead = get_lookahead(result := pending.popleft().result())
                yield result
        while pending:
            yield pending.popleft().result()
