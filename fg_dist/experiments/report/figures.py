"""A report's figures: curves over training, scores by the size of the foreground, and grids of masks."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from data_shards.reader import Sample, Split
from fg_dist.engine.metric_logger import read_metrics
from fg_dist.evaluation.protocols import get_protocol
from fg_dist.evaluation.summary import COLUMNS, Report
from fg_dist.evaluation.upsample import to_label_map
from fg_dist.evaluation.visualization import to_pil_images
from fg_dist.experiments.report.groups import Group
from fg_dist.inference.loading import load
from fg_dist.refinement import DEFAULT_REFINEMENT
from fg_dist.refinement.steps import refine_masks
from fg_dist.transforms.geometry import crop_square_image, crop_square_labels
from fg_dist.utils.errors import InputError
from fg_dist.utils.visualization import create_image_grid, overlay_masks

BIN_COUNT, IMAGE_COUNT, IMAGE_SIZE = 5, 6, 224


def bin_by_foreground_size(report: Report, metric: str) -> np.ndarray:
    """Return the mean scores (BIN_COUNT,) in equal bins of the foreground fraction. An empty bin is NaN."""
    fractions = report.get("foreground_shares", {})
    bins: list[list[float]] = [[] for _ in range(BIN_COUNT)]
    for name, fraction in fractions.items():
        if (score := report["per_image"][name][metric]) is not None:
            bins[min(int(fraction * BIN_COUNT), BIN_COUNT - 1)].append(score)
    return np.array([np.mean(x) if x else np.nan for x in bins])


def plot_training_curves(groups: list[Group], names: Sequence[str]) -> Figure | None:
    """Plot the logged values of these `names` over the steps, with a line for each seed, or return None."""
    logs = [[read_metrics(run.directory) for run in group.runs] for group in groups]
    curves = {name: [[_extract_curve(log, name) for log in seeds] for seeds in logs] for name in names}
    curves = {name: x for name, x in curves.items() if any(len(c) > 1 for seeds in x for c in seeds)}
    if not curves:
        return None
    figure, lines = _create_figure(len(curves), groups), {}
    for axes, (name, group_curves) in zip(figure.axes, curves.items(), strict=True):
        for group_index, seeds in enumerate(group_curves):
            for curve in filter(len, seeds):
                style = _get_line_style(group_index)
                (lines[group_index],) = axes.plot(*curve.T, **style, linewidth=1.2, markersize=0)
        axes.set(xlabel="Step", ylabel=COLUMNS.get(name.removeprefix("val/"), name))
    return _add_legend(figure, {groups[index].name: lines[index] for index in sorted(lines)})


def _extract_curve(log: list[dict[str, Any]], name: str) -> np.ndarray:
    """Return the points (P, 2) of one logged value."""
    return np.array([(line["step"], line[name]) for line in log if isinstance(line.get(name), int | float)])


def plot_size_curves(groups: list[Group]) -> Figure | None:
    """Plot mBO by foreground size, as in Figures 1 and 2, with each group's mean and range over seeds."""

    def stack_seeds(group: Group, metric: str) -> np.ndarray:
        return np.stack([bin_by_foreground_size(run.scores, metric) for run in group.scored_runs])

    curves = {metric: [stack_seeds(group, metric) for group in groups] for metric in ("mbo_i", "mbo_c")}
    curves = {metric: x for metric, x in curves.items() if not np.isnan(np.concatenate(x)).all()}
    if not curves:
        return None
    figure, centres = _create_figure(len(curves), groups), 100 * (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT
    for axes, (metric, group_curves) in zip(figure.axes, curves.items(), strict=True):
        for group_index, seeds in enumerate(group_curves):
            (line,) = axes.plot(centres, seeds.mean(axis=0), **_get_line_style(group_index))
            low, high = seeds.min(axis=0), seeds.max(axis=0)
            axes.fill_between(centres, low, high, color=line.get_color(), alpha=0.1)
        axes.set(xlabel="Foreground, in percent of the image", ylabel=COLUMNS[metric], xlim=(0, 100))
    return _add_legend(figure, {x.name: line for x, line in zip(groups, axes.lines, strict=True)})


def _create_figure(chart_count: int, groups: list[Group]) -> Figure:
    figure = Figure((10, 4 + 0.11 * len(groups)), layout="constrained")
    figure.subplots(1, chart_count)
    return figure


def _get_line_style(group_index: int) -> dict[str, Any]:
    """Return a group's style, which is the same in every chart."""
    marker, dashes = [("o", "-"), ("s", "--"), ("^", ":")][group_index // 10 % 3]
    return {"color": f"C{group_index % 10}", "marker": marker, "linestyle": dashes}


def _add_legend(figure: Figure, lines: dict[str, Line2D]) -> Figure:
    legend = figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def encode_figure(figure: Figure | Image.Image, suffix: str) -> bytes:
    """Encode a chart or a grid as `png` or `pdf`. A PDF has no date, so that it is reproducible."""
    file = io.BytesIO()
    if isinstance(figure, Image.Image):
        figure.save(file, suffix, quality=95, resolution=150, creationDate=None, modDate=None)
    else:
        with rc_context({"pdf.fonttype": 42}):  # Conferences reject the default, Type 3 fonts.
            figure.savefig(file, format=suffix, dpi=120, metadata={"CreationDate": None})
    return file.getvalue()


def select_samples(split: Split, names: Sequence[str]) -> list[Sample]:
    """Return the images with these `names`, or else evenly spaced ones. An extension is ignored."""
    if not names:
        return split.read_spaced(IMAGE_COUNT)
    all_names = split.map(lambda index: split[index].name, range(len(split)))
    indices = []
    for name in names:
        if not (matches := [x for x in (name, name.rpartition(".")[0]) if x in all_names]):
            raise InputError(f"--images: {split.location} has no image {name}; its first is {all_names[0]}")
        indices.append(all_names.index(matches[0]))
    return split.read(indices)


def draw_mask_grid(groups: list[Group], split: Split, image_names: Sequence[str]) -> Image.Image:
    """Draw the masks of each group's first seed, as in Figures 3 and 6."""
    samples = select_samples(split, image_names)
    protocol = get_protocol(split, groups[0].scored_runs[0].scores["protocol"])
    crops = torch.stack([crop_square_image(x.photo(), IMAGE_SIZE) for x in samples])
    backgrounds = to_pil_images(crops / 255, IMAGE_SIZE)
    truths = [crop_square_labels(x.labels().instances, IMAGE_SIZE).astype(np.uint8) for x in samples]
    label_maps = {"truth": truths}
    for group in groups:
        model = load(group.scored_runs[0].directory, precision="fp32").model
        images = [crop_square_image(x.photo(), model.image_size, protocol.resize) for x in samples]
        raw = model.infer(torch.stack(images))
        masks = refine_masks(raw, DEFAULT_REFINEMENT, model.regions).reported_masks
        label_maps[f"{group.name} "] = [to_label_map(x, (IMAGE_SIZE, IMAGE_SIZE)) for x in masks]
    overlays = {name: list(map(overlay_masks, backgrounds, x)) for name, x in label_maps.items()}
    return create_image_grid({"image": backgrounds} | overlays)
