"""Formatting tables and sizes as text."""

from collections.abc import Container, Sequence

from tabulate import tabulate


def format_text_table(rows: Sequence[Sequence[str]], *, left_aligned: Container[int] = (0,)) -> str:
    """Format `rows`. Columns are right-aligned, unless their index is in `left_aligned`."""
    alignments = ["left" if index in left_aligned else "right" for index in range(len(rows[0]))]
    return tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=alignments)


def format_size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
