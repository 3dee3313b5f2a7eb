"""A report's tables, and their Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import mean, stdev

from tabulate import LATEX_ESCAPE_RULES, tabulate

from fg_dist.evaluation.summary import COLUMNS, Report, format_score
from fg_dist.experiments.report.groups import Group
from fg_dist.experiments.report.published_scores import get_published_scores


@dataclass(frozen=True)
class SeedScores:
    """A score's values over seeds."""

    values: list[float]

    @property
    def deviation(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    def __str__(self) -> str:
        if not self.values:
            return "-"
        return f"{mean(self.values):.1f}" + ("" if self.deviation is None else f" ± {self.deviation:.1f}")


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str | SeedScores]]

    @property
    def lines(self) -> list[list[str]]:
        """The header and the rows, each cell as one line of text."""
        return [self.header, *([" ".join(str(cell).split()) for cell in row] for row in self.rows)]

    def drop_empty_columns(self) -> "Table":
        indices = [i for i in range(len(self.header)) if any(str(row[i]) not in "-" for row in self.rows)]
        rows = [[row[i] for i in indices] for row in self.rows]
        return Table(self.title, [self.header[i] for i in indices], rows)


def build_summary_table(title: str, groups: list[Group]) -> Table:
    """Return a row for each group, with its refined, raw and published scores."""
    header = ["Run", "Seeds", "FG IoU", "mBO^i", "mBO^c", "mIoU", "FG-ARI"]
    header += [f"{kind} {name}" for kind in ("Raw", "Published") for name in ("FG IoU", "mBO^i", "mBO^c")]
    rows: list[list[str | SeedScores]] = []
    for group in groups:
        reports = [run.scores for run in group.scored_runs]
        raw = [x["sources"][x["masks"].partition("+")[0]] for x in reports]
        scores = [_collect_scores(reports, name) for name in ("fg_iou", "mbo_i", "mbo_c", "miou", "fg_ari")]
        scores += [_collect_scores((x["sources"].get("indicator", {}) for x in reports), "fg_iou")]
        scores += [_collect_scores(raw, name) for name in ("mbo_i", "mbo_c")]
        published_scores = map(format_score, get_published_scores((group.scored_runs or group.runs)[0]))
        rows.append([group.name, str(len(reports) or ""), *scores, *published_scores, group.notes])
    return Table(title, [*header, "Notes"], rows).drop_empty_columns()


def build_mask_table(title: str, groups: list[Group]) -> Table:
    """Return a row for each source of masks and each step of refinement, and then the baselines."""
    rows: list[list[str | SeedScores]] = []
    baselines: Report = {}
    for group in groups:
        sources = [run.scores["sources"] for run in group.scored_runs]
        for source in dict.fromkeys(name for x in sources for name in x):
            scores = [_collect_scores((x.get(source, {}) for x in sources), name) for name in COLUMNS]
            rows.append([group.name, source, *scores])
        baselines |= group.scored_runs[0].scores["baselines"]
    for source, report in baselines.items():
        rows.append(["baseline", source, *(_collect_scores([report], name) for name in COLUMNS)])
    return Table(f"{title}: all masks", ["Run", "Masks", *COLUMNS.values()], rows).drop_empty_columns()


def _collect_scores(scores: Iterable[Report], name: str) -> SeedScores:
    return SeedScores([x[name] for x in scores if x.get(name) is not None])


def to_markdown(tables: list[Table], footnote: str) -> str:
    def escape_cell(cell: object) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(cell).split()))

    parts = []
    for table in tables:
        header, *rows = ([escape_cell(cell) for cell in line] for line in table.lines)
        parts += [f"## {escape_cell(table.title)}", tabulate(rows, header, "github", disable_numparse=True)]
    return "\n\n".join([*parts, footnote]) + "\n"


def to_latex(tables: list[Table], footnote: str) -> str:
    """Return LaTeX that needs booktabs and graphicx. A table wider than the text is scaled down."""
    lines = [f"% {footnote}"]
    for table in tables:
        header, *rows = table.lines
        title = "".join(LATEX_ESCAPE_RULES.get(x, x) for x in " ".join(table.title.split()))
        tabular = tabulate(rows, header, "latex_booktabs", disable_numparse=True)
        lines += [
            r"\begin{table}",
            rf"\caption{{{_convert_latex_symbols(title)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            _convert_latex_symbols(tabular) + "}",
            r"\end{table}",
            "",
        ]
    return "\n".join(lines)


def _convert_latex_symbols(escaped: str) -> str:
    """Convert the symbols that tabulate leaves as they are.

    At the start of a row, LaTeX would read a bracket or a star as an option.
    """
    escaped = re.sub(r"[\[\]*]", r"{\g<0>}", escaped).replace("|", r"\textbar{}").replace("±", r"$\pm$")
    return re.sub(r"mBO\\\^\{\}(\w)", r"mBO$^\1$", escaped)


def to_csv(table: Table) -> str:
    """Return the table as CSV. Each score takes two columns: its mean and its standard deviation."""

    def format_cells(cell: str | SeedScores) -> list[str | float | None]:
        if isinstance(cell, SeedScores):
            return [mean(cell.values) if cell.values else None, cell.deviation]
        # A spreadsheet would evaluate a name that starts like a formula.
        return ["" if cell == "-" else re.sub(r"^\s*[=+\-@]", r"'\g<0>", cell)]

    header = []
    for name, cell in zip(table.header, table.rows[0], strict=True):
        header += [name, f"{name} deviation"] if isinstance(cell, SeedScores) else [name]
    rows = ([x for cell in row for x in format_cells(cell)] for row in table.rows)
    csv.writer(file := io.StringIO()).writerows([header, *rows])
    return file.getvalue()
