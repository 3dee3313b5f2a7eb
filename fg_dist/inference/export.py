"""`fg-dist export`: a run's model in the Hugging Face layout, with no path or image from its training."""

import copy
import json
from pathlib import Path
from typing import Any

import yaml

from fg_dist import pretrained
from fg_dist.config.model_names import resolve_model_name
from fg_dist.evaluation.summary import format_report
from fg_dist.inference.licenses import LICENSE_FILE, resolve_license
from fg_dist.inference.segmentation import MIN_PREDICTED_SCORE
from fg_dist.inference.segmenter import Segmenter
from fg_dist.models.base import Model, SizeOverrides
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.models.serialization import (
    FORMAT_VERSION,
    MODEL_FILE_NAME,
    require_empty_directory,
    save_new_model,
)
from fg_dist.run_directory.collapse import CARD, CARD_NOTICE
from fg_dist.run_directory.metadata import (
    CONFIG,
    read_config,
    read_inputs,
    read_results,
    read_training_digests,
)
from fg_dist.run_directory.model_loading import open_model
from fg_dist.run_directory.resume_checks import select_result_values
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import write_atomically
from fg_dist.utils.version import get_code_version

_CARD = """---
{metadata}---

# {title}

It segments images at {size} px{checkpoint_note}, and was exported by fg-dist {version}.
The method is from "Pay Attention to the Foreground in Object-Centric Learning" (Tian et al., CVPR 2025).
{host_note}The file includes any pretrained networks that the model uses, whose licences apply.
{license_notice}

```sh
pip install .  # in a checkout of fg-dist
```

```python
import fg_dist

(result,) = fg_dist.load("this directory, or its name on the hub").segment("image.jpg")
for instance in result.instances:
    print(instance.box, instance.score)
```
{onnx_usage}
## Scores

{scores}

## Provenance

{provenance}
"""
_ONNX_USAGE = """
## Without PyTorch

`model.onnx` takes RGB images of any size, and resizes them to about {size} px.

```sh
pip install onnxruntime numpy pillow
```

```python
import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession("model.onnx")
image = np.asarray(ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB"))
images = image.transpose(2, 0, 1)[None]  # uint8 (batch, 3, height, width)
slots, masks, scores, boxes, labels = session.run(None, {{"images": images}})
for label in np.flatnonzero(scores[0] >= {min_score}):  # Label 0 is the background, and has score 0.
    print(boxes[0, label], scores[0, label], (labels[0] == label).sum())
```
"""


def export_for_hub(
    run: str,
    out: Path,
    *,
    licence: str | None = None,
    license_file: Path | None = None,
    onnx_sizes: SizeOverrides | None = None,
) -> list[str]:
    """Write the export to the empty or absent directory `out`, and return the names of its files.

    With `onnx_sizes`, it includes `model.onnx`, for which they override the model's.
    """
    require_empty_directory(out)
    model, directory, step, is_checkpoint, collapse_reasons = open_model(Path(resolve_model_name(run)))
    export_license = resolve_license(model, licence, license_file)
    # A run's results are those of its last step.
    results: dict[str, Any] = {"steps": step} if is_checkpoint else read_results(directory) or {}
    description = model.get_description()
    host = description.get("model", {}).get("host")
    scores = "It has not been scored, since it was trained without `--data.val`."
    if val := results.get("val"):
        scores = f"On the split with the fingerprint {val['data']}:\n\n```\n{format_report(val)}\n```"
    if collapse_reasons:
        scores = f"{CARD_NOTICE}{'; '.join(collapse_reasons)}.\n\n{scores}"
    graph, onnx_usage = _export_graph(model, onnx_sizes) if onnx_sizes else (None, "")
    card = _CARD.format(
        onnx_usage=onnx_usage,
        title=f"A `{host}` model of objects" if host else "A foreground indicator",
        metadata=yaml.safe_dump(_build_card_metadata(model, export_license.metadata), sort_keys=False),
        host_note=_format_host_note(host) + _format_data_credit(directory),
        license_notice=export_license.notice,
        size=model.image_size,
        checkpoint_note=f", is from the checkpoint of step {step}" if is_checkpoint else "",
        version=get_code_version(),
        scores=scores,
        provenance=_format_provenance(directory, results),
    )
    config = {"format_version": FORMAT_VERSION, "stage": model.stage, "description": description}
    files = {"config.json": json.dumps(config, indent=2).encode(), CARD: card.encode()}
    if export_license.text:
        files[LICENSE_FILE] = export_license.text
    if graph:
        files["model.onnx"] = graph
    # The largest file is first, so that a full disk leaves `out` empty for a retry.
    save_new_model(model, out, collapse_reasons=collapse_reasons)
    for name, content in files.items():
        with write_atomically(out / name, overwrite=False) as temporary_path:
            temporary_path.write_bytes(content)
    return [MODEL_FILE_NAME, *files]


def _export_graph(model: Model, sizes: SizeOverrides) -> tuple[bytes, str]:
    """Return the ONNX file, and its section of the card."""
    segmenter = Segmenter(copy.deepcopy(model), precision="fp32")
    segmenter.require_exportable()
    segmenter.model.apply_size_overrides(sizes).requires_grad_(False)
    try:
        from fg_dist.inference.onnx_export import convert_to_onnx
    except ModuleNotFoundError as error:
        raise InputError(
            f"--format onnx needs {error.name}; install fg-dist with the extra [onnx]"
        ) from error
    usage = _ONNX_USAGE.format(size=segmenter.model.image_size, min_score=MIN_PREDICTED_SCORE)
    return convert_to_onnx(segmenter).SerializeToString(), usage


def _build_card_metadata(model: Model, license_fields: dict[str, str]) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "library_name": "fg-dist",
        "pipeline_tag": "image-segmentation",
        "tags": ["object-centric-learning", "slot-attention", "unsupervised"],
        **license_fields,
    }
    if model.backbone and (name := model.backbone.vit.pretrained_cfg.get("hf_hub_id")):
        metadata |= {"base_model": name, "base_model_relation": "adapter"}
    return metadata


def _format_host_note(host: str | None) -> str:
    if host in ("clusters", "instances"):
        return f"The `{host}` host is specific to fg-dist, and is not in the paper.\n"
    if host and host not in HOSTS.built_in:
        return f"The `{host}` host is a plug-in, which must be installed or registered to load this model.\n"
    return ""


def _format_data_credit(run: Path) -> str:
    """Credit the packaged model's training images, if the run or one of its ancestors learned from it."""
    is_derived = read_training_digests(pretrained.DIRECTORY) <= read_training_digests(run)
    return f"{pretrained.CREDIT}\n" if is_derived else ""


def _format_provenance(run: Path, results: dict[str, Any]) -> str:
    if not (run / CONFIG).exists():
        return "Its training is not recorded: it was imported, or exported before."
    record = {
        "fingerprints": read_inputs(run),
        "run": {name: results.get(name) for name in ("steps", "precision", "version")},
        "settings": select_result_values(read_config(run)),
    }
    return f"```yaml\n{yaml.safe_dump(record, sort_keys=False, default_flow_style=False)}```"
