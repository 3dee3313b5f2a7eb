"""Console output: results on standard output, and logs on standard error."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tqdm.contrib.logging import logging_redirect_tqdm

from fg_dist.utils.launcher import is_main_process
from fg_dist.utils.progress import ProgressBar


def print_result(text: object) -> None:
    """Print a command's result, on rank 0 only."""
    if is_main_process():
        print(text)


def enable_default_logging() -> AbstractContextManager[None]:
    """Log to standard error within the block, unless the calling program has configured logging."""
    return nullcontext() if logging.getLogger("fg_dist").hasHandlers() else log_to_stderr()


@contextmanager
def log_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler()
    loggers = [logging.getLogger(name) for name in ("fg_dist", "data_shards")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    try:
        with logging_redirect_tqdm(loggers, ProgressBar):  # Log lines must not overwrite a progress bar.
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
