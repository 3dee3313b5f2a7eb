"""The results of the doctor's checks, and how they are printed."""

import socket
import textwrap
from typing import Literal, NamedTuple, get_args

from fg_dist.utils.distributed import gather_from_ranks, get_rank

Status = Literal["skipped", "ok", "warning", "FAILED"]
"""In order of severity. With a warning, a job still runs correctly."""

_INDENT, _WIDTH = 24, 110


class CheckResult(NamedTuple):
    status: Status
    text: str
    hint: str = ""


def print_check_result(check: str, result: CheckResult) -> None:
    """Print and flush, so that the output shows which check hangs."""
    indent = " " * _INDENT
    prefixes = [f"{result.status:9}{check}".ljust(_INDENT), indent]
    texts = [result.text, result.hint and f"Hint: {result.hint}."]
    lines = [
        textwrap.fill(text, _WIDTH, initial_indent=prefix, subsequent_indent=indent, break_on_hyphens=False)
        for prefix, text in zip(prefixes, texts, strict=True)
        if text
    ]
    print(*lines, sep="\n", flush=True)


class CheckResults:
    """The worst result of any rank for each check. All ranks must make each call, and rank 0 prints."""

    def __init__(self) -> None:
        self.statuses: dict[str, Status] = {}

    def add_result(self, check: str, result: CheckResult) -> None:
        rank_results = gather_from_ranks(lambda: (socket.gethostname(), result))
        worst = max((x for _, x in rank_results), key=lambda x: get_args(Status).index(x.status))
        ranks = [index for index, (_, x) in enumerate(rank_results) if x.status == worst.status]
        if len(ranks) < len(rank_results):
            hosts = ", ".join(dict.fromkeys(rank_results[index][0] for index in ranks))
            text = f"On {len(ranks)} of {len(rank_results)} ranks ({hosts}): {worst.text}"
            worst = worst._replace(text=text)
        self.statuses[check] = worst.status
        if get_rank() == 0:
            print_check_result(check, worst)

    def get_checks(self, status: Status) -> list[str]:
        return [check for check, actual in self.statuses.items() if actual == status]
