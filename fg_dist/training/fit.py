"""`fg-dist fit`: from a directory of images to a trained model and a visualization of its masks."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from data_shards.manifest import compute_digest, find_splits
from data_shards.reader import Split
from data_shards.sources import Record, directory_source, fingerprint_records
from data_shards.writer import pack, read_validated_members
from fg_dist import pretrained
from fg_dist.config.schema import get_config_fields
from fg_dist.engine.hardware import is_cpu_only
from fg_dist.run_directory.metadata import CONFIG, read_config
from fg_dist.training.cache.config import CacheConfig
from fg_dist.training.config import StageConfig
from fg_dist.training.instances.config import SelfTrainingConfig
from fg_dist.training.pipeline import plan_stages, require_writable_visualization, run_pipeline
from fg_dist.training.run import open_trainer
from fg_dist.training.stages import SegmentingConfig, parse_overrides
from fg_dist.utils.distributed import run_on_main_rank
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import write_text

log = logging.getLogger(__name__)

_ADAPTATION = {
    "init_from": pretrained.NAME,
    "teacher": pretrained.NAME,
    "epochs": 2,
    "least_steps": 80,
    "batch_size": 8,
    "scenes_per_image": 2,
    "teacher_size": 448,
    "teacher_margin": 0.7,
    "optimizer.lr": 5e-5,
}
"""One short round of self-training. At a higher learning rate, a few images would undo the pretraining."""


def fit(image_directory: Path, output_directory: Path, flags: Sequence[str], *, from_scratch: bool) -> str:
    """Pack and train, resuming from `output_directory`, and return a summary. Every rank must call this."""
    configs = plan_fit(image_directory, output_directory, flags, from_scratch=from_scratch)
    with open_trainer(configs["fusion"]):
        run_on_main_rank(lambda: _pack_images(image_directory, output_directory))
        summary = run_pipeline(output_directory, configs, visualized_split="train")
    return f"The model: {output_directory / 'fusion'}{summary}"


def plan_fit(
    image_directory: Path, output_directory: Path, flags: Sequence[str], *, from_scratch: bool
) -> dict[str, SegmentingConfig]:
    """Return the config of each stage to train. The default preset depends on the device."""
    if output_directory.resolve().is_relative_to(image_directory.resolve()):
        raise InputError(f"--out {output_directory} must not be inside the input directory {image_directory}")
    preset = "small" if is_cpu_only() else "fast"
    if from_scratch or not _can_adapt_pretrained(output_directory, flags):
        return plan_stages(output_directory, flags, preset=preset)
    return plan_stages(output_directory, flags, preset=preset, **_ADAPTATION)


def _can_adapt_pretrained(output_directory: Path, flags: Sequence[str]) -> bool:
    """Return False if `flags` describe another model, or if `output_directory` already holds one."""
    sections = (StageConfig, CacheConfig, SelfTrainingConfig)
    adaptable_fields = set().union(["num_slots"], *map(get_config_fields, sections)) - {"preset"}
    for name in parse_overrides(flags):
        if name not in adaptable_fields and not name.startswith("instances."):
            log.info("Not starting from the model `pretrained`, since %s is set", name)
            return False
    if (output_directory / "fusion" / CONFIG).exists():
        return read_config(output_directory / "fusion").get("host") == "instances"
    return not (output_directory / "indicator" / CONFIG).exists()


def _pack_images(image_directory: Path, output_directory: Path) -> None:
    require_writable_visualization(output_directory)
    records, shards = directory_source.list_splits(image_directory), output_directory / "shards"
    # Computed before packing, so that the next call detects an image that changes meanwhile.
    fingerprint, fingerprint_path = fingerprint_records(records["train"]), output_directory / ".photos.stamp"
    is_unchanged = fingerprint_path.exists() and fingerprint_path.read_text() == fingerprint
    # Previous releases skipped HEIC, and stored the fingerprint in photos.txt.
    legacy_path = output_directory / "photos.txt"
    is_legacy = legacy_path.exists() and legacy_path.stat().st_size == len(fingerprint)
    skipped_suffixes = (".heic", ".heif") if is_legacy else ()
    comparable = [x for x in records["train"] if not x.path.lower().endswith(skipped_suffixes)]
    if not find_splits(shards):
        log.info("Packing %s", image_directory)
        pack(records, shards, source="folder")
    elif not (is_unchanged or _has_same_images(comparable, Split(shards / "train"))):
        problem = f"{output_directory} was started with other images than {image_directory} contains now"
        raise InputError(f"{problem}; choose another --out")
    write_text(fingerprint_path, fingerprint)


def _has_same_images(records: list[Record], split: Split) -> bool:
    """Return whether packing `records` would produce the images of `split`. This reads every image."""
    packed, current = Counter(split.get_digests()), Counter[str]()
    file_digests: dict[Path, str] = {}
    for record in records:
        with suppress(InputError, OSError):
            if (checksum := compute_digest(record.read()[0])) not in packed:
                read_validated_members(record)  # Raises for a file that packing skips.
                # Previous releases packed a multi-frame file as one sample.
                path = record.files[0]
                if path in file_digests or (checksum := compute_digest(path.read_bytes())) in packed:
                    file_digests.setdefault(path, checksum)
                    continue
            current[checksum] += 1
    return current + Counter(file_digests.values()) == packed
