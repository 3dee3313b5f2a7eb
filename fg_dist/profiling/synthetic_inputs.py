"""Synthetic images and weights. Nothing is downloaded, as speed does not depend on the weights."""

import io
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from data_shards.images import encode_png
from data_shards.labels import CLASSES, FLAGS, INSTANCES
from data_shards.reader import Sample, Split
from data_shards.sources import Contents, Record, scenes
from data_shards.writer import pack
from fg_dist.config.schema import Values
from fg_dist.layers.backbone import Backbone
from fg_dist.layers.pretrained import import_diffusers
from fg_dist.models.indicator import Indicator, IndicatorModelConfig
from fg_dist.models.serialization import save_model
from fg_dist.training.stages import resolve_stage
from fg_dist.utils.locks import acquire_lock

IMAGE_SIZE, NOISE_STD, JPEG_QUALITY = (640, 480), 8, 95
"""With this much noise, a generated JPEG is as large as the average one in COCO."""

_AUTOENCODERS: dict[str, tuple[str, list[int], Values]] = {
    "slot_diffusion": ("VQModel", [64, 128, 256], {"num_vq_embeddings": 4096}),
    "lsd": ("AutoencoderKL", [128, 256, 512, 512], {}),
}
"""The class, the widths and the options of each diffusion host's published autoencoder."""


def pack_images(directory: Path, count: int, source: str | None, *, max_size: int | None = None) -> Split:
    """Pack the first `count` images of the split `source`, or as many generated ones, in `directory`."""
    name, workers = f"images-{count}-{max_size}", 1 if source else None
    with acquire_lock(directory / ".images.lock"):  # Concurrent benchmarks use the same input files.
        if not (directory / name).exists():
            records = _list_records(count, source)
            if max_size:  # Images with masks would not be downscaled.
                records = [Record(x.name, x.path, partial(_read_without_masks, x)) for x in records]
            splits = {name: records}
            pack(splits, directory, source="bench", shard_size=64, workers=workers, max_side=max_size)
    return Split(directory / name)


def save_random_weights(directory: Path, name: str) -> Path:
    with acquire_lock(directory / ".weights.lock"):
        if not (path := directory / f"{name}.safetensors").exists():
            torch.manual_seed(0)
            save_file(timm.create_model(name, num_classes=0).state_dict(), path)
    return path


def save_random_autoencoder(directory: Path, host: str) -> Path:
    class_name, widths, options = _AUTOENCODERS[host]
    with acquire_lock(directory / ".weights.lock"):
        if not (path := directory / class_name).exists():
            torch.manual_seed(0)
            autoencoder = getattr(import_diffusers(), class_name)(
                block_out_channels=widths,
                down_block_types=["DownEncoderBlock2D"] * len(widths),
                up_block_types=["UpDecoderBlock2D"] * len(widths),
                layers_per_block=2,
                **options,
            )
            autoencoder.save_pretrained(path)
    return path


def save_untrained_indicator(directory: Path, config: IndicatorModelConfig) -> Path:
    with acquire_lock(directory / ".indicator.lock"):
        if not (run := directory / f"indicator-{zlib.crc32(repr(config).encode()):08x}").exists():
            run.mkdir()
            torch.manual_seed(0)
            save_model(Indicator(config, Backbone(config.backbone, pretrained=True)), run)
    return run


def resolve_with_random_weights(stage: str, directory: Path, *overrides: Values) -> Any:
    """Resolve a config with a random backbone and an untrained indicator, which are saved in `directory`."""
    indicator, fusion = (resolve_stage(name, *overrides) for name in ("indicator", "fusion"))
    if stage == "fusion":  # A host's recipe may name another backbone.
        indicator.model.backbone.name = fusion.model.backbone.name
    backbone = indicator.model.backbone
    backbone.weights = str(save_random_weights(directory, backbone.name))
    if stage == "indicator":
        return indicator
    if (host := fusion.model.host) in _AUTOENCODERS:
        fusion.model.host_config.autoencoder = str(save_random_autoencoder(directory, host))
    # These are set after resolving, so that the config inherits no values from the untrained indicator.
    fusion.indicator = str(save_untrained_indicator(directory, indicator.model))
    fusion.model.backbone.weights = backbone.weights if fusion.model.mode == "none" else None
    return fusion


def _list_records(count: int, source: str | None) -> list[Record]:
    if not source:
        return [Record(str(i), f"{i}.jpg", partial(_generate_contents, i)) for i in range(count)]
    samples = (split := Split(source)).read(range(min(count, len(split))))
    return [Record(x.name, x.name, partial(_get_contents, x), x.meta["void"]) for x in samples]


def _get_contents(sample: Sample) -> Contents:
    members = sample.members
    return members[sample.meta["photo"]], {x: members[x] for x in (INSTANCES, CLASSES, FLAGS) if x in members}


def _read_without_masks(record: Record) -> Contents:
    return record.read()[0], {}


def _generate_contents(seed: int) -> Contents:
    rng = np.random.default_rng(seed)
    pixels, instances, classes = (
        np.asarray(Image.fromarray(x).resize(IMAGE_SIZE, Image.Resampling.NEAREST))
        for x in scenes.draw_scene(rng)
    )
    noisy = (pixels + rng.normal(0, NOISE_STD, pixels.shape)).clip(0, 255).astype(np.uint8)
    Image.fromarray(noisy).save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue(), {INSTANCES: encode_png(instances), CLASSES: encode_png(classes)}
