"""Writing a report's files."""

import base64
import io
import logging
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Template
from matplotlib.figure import Figure
from PIL import Image

from data_shards.reader import Split
from data_shards.urls import is_url, strip_credentials
from fg_dist.evaluation.protocols import ProtocolName
from fg_dist.experiments.report import figures, tables
from fg_dist.experiments.report.groups import (
    Group,
    create_model_group,
    find_runs,
    group_runs,
    is_standalone_model,
)
from fg_dist.experiments.report.published_scores import CREDIT
from fg_dist.inference.split_evaluation import evaluate
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import OutputDirectory

log = logging.getLogger(__name__)

FOOTNOTE = (
    "Scores are in percent, as mean ± standard deviation over seeds. Collapsed runs count in them. "
    "The host is the slot model that the foreground indicator is fused into. The name of a row of masks "
    "gives their source and then each step of refinement. For example, slot+gate+merge+edges means slot "
    "attention's masks, with the indicator's background removed, similar masks merged, and borders moved "
    f"to the image's edges. The raw scores are before any refinement. {CREDIT}"
)


def write_report(
    roots: Sequence[Path], out: Path, *, data: str | None, protocol: ProtocolName, image_names: Sequence[str]
) -> Path:
    """Write the report, and return the path of its page.

    With `data`, finished runs are scored on that split now. Otherwise their saved scores are used.
    `image_names` selects the images of the grid of masks.
    """
    if protocol != "spot" and not data:
        raise InputError(f"--protocol {protocol} requires --data, since saved scores use the protocol `spot`")
    model_paths = list(dict.fromkeys(filter(is_standalone_model, roots)))
    if (model_paths or image_names) and not data:
        subject = f"{model_paths[0]} has no saved scores, so it" if model_paths else "--images"
        raise InputError(f"{subject} requires --data")
    runs, split = find_runs([x for x in roots if x not in model_paths]), Split(data) if data else None
    outputs, contents = OutputDirectory(out, "report"), dict[str, bytes]()
    if split:  # Scoring is slow, so these are checked first.
        figures.select_samples(split, image_names)
        outputs.require_writable("index.html", "tables.md", "tables.tex")
    for run in runs:
        if split and run.results:
            log.info("Scoring %s", run.directory)
            run.config_values["data.val"] = data
            run.results["val"] = evaluate(run.directory, str(data), protocol=protocol)
    location = strip_credentials(str(data))
    models = [create_model_group(x, location, evaluate(x, str(data), protocol=protocol)) for x in model_paths]

    sections, all_tables = [], list[tables.Table]()
    for table_number, (title, groups) in enumerate(group_runs(runs, models).items(), 1):
        section_tables, figure_urls = {"summary": tables.build_summary_table(title, groups)}, {}
        if groups[0].scored_runs:
            section_tables["masks"] = tables.build_mask_table(title, groups)
        for kind, caption, figure in _draw_figures(groups, split, image_names):
            if figure:
                name = f"{table_number}-{kind}"
                contents |= {f"{name}.{x}": figures.encode_figure(figure, x) for x in ("png", "pdf")}
                figure_urls[caption] = _encode_data_url(Image.open(io.BytesIO(contents[f"{name}.png"])))
        for kind, table in section_tables.items():
            contents[f"{table_number}-{kind}.csv"] = tables.to_csv(table).encode()
        components = dict(_find_visualizations(groups))
        sections.append({**section_tables, "figures": figure_urls, "components": components})
        all_tables += section_tables.values()
    contents["tables.md"] = tables.to_markdown(all_tables, FOOTNOTE).encode()
    contents["tables.tex"] = tables.to_latex(all_tables, FOOTNOTE).encode()
    page = Template((files(__package__) / "page.html").read_text("utf-8"), autoescape=True)
    contents["index.html"] = page.render(sections=sections, footnote=FOOTNOTE).encode()
    outputs.write_files(contents)
    return out / "index.html"


def _draw_figures(
    groups: list[Group], requested_split: Split | None, image_names: Sequence[str]
) -> Iterator[tuple[str, str, Figure | Image.Image | None]]:
    """Yield each figure's name, caption and content, which is None for an empty chart."""
    losses, scores = ["loss", "grad_norm"], ["val/mbo_i", "val/fg_ari", "val/fg_iou"]
    yield "losses", "The loss and the gradient's norm", figures.plot_training_curves(groups, losses)
    yield "scores", "Scores during training, on a sample", figures.plot_training_curves(groups, scores)
    if not groups[0].scored_runs:
        return
    yield "sizes", "Scores by the size of the foreground", figures.plot_size_curves(groups)
    run = groups[0].scored_runs[0]
    if location := run.config_values["data.val"]:
        try:
            # The run is untrusted input, so a URL in its files must not trigger a request.
            if is_url(location) and not requested_split:
                raise InputError(f"pass --data {location} to fetch its images")
            if (split := requested_split or Split(location)).manifest.fingerprint != run.scores["data"]:
                raise InputError(f"{location} is no longer the split that was scored")
            yield (
                "masks",
                "Each run's masks, from its first seed",
                figures.draw_mask_grid(groups, split, image_names),
            )
        except InputError as error:
            log.warning("No grid of masks: %s", error)


def _find_visualizations(groups: list[Group]) -> Iterator[tuple[str, str]]:
    """Yield each group's name and `masks.png`, which corresponds to the supplement's Figures 4 and 5."""
    for group in groups:
        if runs := [run for run in group.runs if run.results and (run.directory / "masks.png").exists()]:
            yield group.name, _encode_data_url(Image.open(runs[0].directory / "masks.png"))


def _encode_data_url(image: Image.Image) -> str:
    image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
