"""`fg-dist demo`: both stages on the built-in generated scenes."""

from pathlib import Path

from data_shards.manifest import find_splits
from data_shards.reader import Split
from data_shards.sources import scenes
from data_shards.writer import pack
from fg_dist.evaluation.model_scores import score_model
from fg_dist.evaluation.summary import format_report
from fg_dist.inference.loading import load
from fg_dist.training.pipeline import plan_stages, require_writable_visualization, run_pipeline
from fg_dist.utils.errors import InputError


def run_demo(output_directory: Path) -> str:
    """Pack, train and score, resuming from `output_directory`, and return a summary."""
    require_writable_visualization(output_directory)
    if not find_splits(shards := output_directory / "shards"):
        pack(scenes.splits(), shards, source="scenes")
    elif (source := Split(shards / "train").manifest.source) != "scenes":
        raise InputError(f"{shards} has the source '{source}', expected 'scenes'; choose another --out")
    configs = plan_stages(output_directory, preset="demo", eval_every=0)
    summary = run_pipeline(output_directory, configs, visualized_split="val")
    report = score_model(load(output_directory / "fusion").model, Split(shards / "val"))
    return format_report(report) + summary
