"""The life cycle of a command: parsing, process setup and exit. A user error is one line, and status 2."""

import atexit
import gc
import os
import select
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from fg_dist.utils.errors import InputError
from fg_dist.utils.launcher import get_launched_world_size
from fg_dist.utils.output import log_to_stderr
from fg_dist.utils.progress import ProgressBar


class Parser(ArgumentParser):
    """A parser that raises `InputError`, with shorthands for `add_argument` that pass `options` on to it."""

    def add_value(self, name: str, metavar: str | None, summary: str, **options: Any) -> None:
        self.add_argument(name, metavar=metavar, help=summary, **options)

    def add_path(self, name: str, metavar: str | None, summary: str, **options: Any) -> None:
        self.add_value(name, metavar, summary, type=parse_user_path, **options)

    def add_integer(self, name: str, summary: str, **options: Any) -> None:
        self.add_argument(name, type=int, help=summary, **options)

    def add_switch(self, name: str, summary: str) -> None:
        self.add_argument(name, action="store_true", help=summary)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def parse_user_path(text: str) -> Path:
    """Parse a path argument and expand `~`, which a shell does not expand in `--out=~/runs`."""
    return Path(os.path.expanduser(text))


@contextmanager
def run_as_command(*, exits_process: bool = True) -> Iterator[None]:
    """Run the block as a command. Pass `exits_process=False` if the process must outlive it."""
    # Importing torch creates millions of long-lived objects, which the garbage collector would rescan.
    gc.set_threshold(100_000)
    # On shared cores, spin-waiting threads starve the running thread.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    tqdm.set_lock(ProgressBar.get_lock())  # For third-party progress bars.
    status = 1
    if exits_process or get_launched_world_size() > 1:
        atexit.register(lambda: _exit_process(status))
    try:
        with log_to_stderr():
            yield
            sys.stdout.flush()
        status = 0
    except (InputError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _is_stdout_closed():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
            raise SystemExit(status := 128 + signal.SIGPIPE) from None
        print("error:", *str(error).splitlines(), file=sys.stderr)
        raise SystemExit(status := 2) from None
    except KeyboardInterrupt:
        raise SystemExit(status := 130) from None
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise


def _is_stdout_closed() -> bool:
    """Return whether the broken pipe is standard output, as when it is piped into `head`."""
    (poller := select.poll()).register(1, select.POLLERR)
    return bool(poller.poll(0))


def _exit_process(status: int) -> None:
    """Exit without interpreter shutdown, which takes seconds and would abort a collective's thread."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
