"""Exporting a `Segmenter` as one ONNX graph, for batches and images of any size."""

from typing import Any

import numpy as np
import onnx
import onnxscript  # noqa: F401  # Torch would report its absence only after tracing.
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from fg_dist.inference.segmenter import ASPECT_STEP, MAX_ASPECT_STEPS, Segmenter, SegmenterOutput
from fg_dist.refinement import DEFAULT_REFINEMENT

OPSET = 20
MAX_LABEL_UPSAMPLING = 5
"""Beyond this factor, `labels` are repeated instead of interpolated, which bounds the memory."""

_GRID_GRAPH = """
<ir_version: 10, opset_import: ["" : {opset}]>
select_grid (uint8[batch, 3, height, width] images)
=> (uint8[batch, 3, height, width] originals, float[rows, columns] grid) {{
    originals = Identity(images)
    shape = Shape<start = 2>(images)
    sides = Cast<to = 11>(shape)
    log_sides = Log(sides)
    log_aspects = MatMul(log_sides, signs)
    errors = Sub(log_aspects, expected_log_aspects)
    distances = Abs(errors)
    index = ArgMin<keepdims = 0>(distances)
    grid_shape = Gather(grid_shapes, index)
    grid = ConstantOfShape(grid_shape)
}}
"""


class _Graph(nn.Module):
    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter = segmenter

    def forward(self, originals: Tensor, grid: Tensor) -> tuple[Tensor, ...]:
        """Only the shape of `grid` is read. Tracing supports sizes from shapes, but not from values."""
        patch_size, (height, width) = self.segmenter.model.backbone.patch_size, originals.shape[-2:]
        size = (patch_size * grid.shape[1], patch_size * grid.shape[0])
        output = self.segmenter.segment_tensor(originals, size, DEFAULT_REFINEMENT)
        limits = (MAX_LABEL_UPSAMPLING * x for x in output.masks.shape[-2:])
        label_size: Any = [torch.sym_min(x, y) for x, y in zip((height, width), limits, strict=True)]
        labels = F.interpolate(output.masks, label_size, mode="bilinear").argmax(dim=1).byte()
        rows, columns = (
            (2 * torch.arange(x) + 1) * y // (2 * x) for x, y in zip((height, width), label_size, strict=True)
        )
        return *output, labels.index_select(2, columns).index_select(1, rows)


def convert_to_onnx(segmenter: Segmenter) -> onnx.ModelProto:
    """Return the graph of an fp32 `segmenter` on the CPU. docs/evaluation.md lists its input and outputs."""
    dynamic = torch.export.Dim.DYNAMIC
    example = (torch.zeros(2, 3, 301, 403, dtype=torch.uint8), torch.zeros(10, 14))
    shapes = ({0: dynamic, 2: dynamic, 3: dynamic}, {0: dynamic, 1: dynamic})
    program = torch.export.export(_Graph(segmenter).eval(), example, dynamic_shapes=shapes)
    program = program.run_decompositions({torch.ops.aten.adaptive_avg_pool2d.default: _pool_adaptively})
    options: Any = {
        "input_names": ["originals", "grid"],
        "output_names": [*SegmenterOutput._fields, "labels"],
    }
    exported = torch.onnx.export(program, opset_version=OPSET, verbose=False, **options)
    assert exported
    ClearMetadataAndDocStringPass()(exported.model)  # Stack traces would reveal local paths.
    model = _prepend_grid_selection(exported.model_proto, segmenter)
    for output in model.graph.output:
        names = {"masks": ["mask_height", "mask_width"], "labels": ["height", "width"]}.get(output.name, [])
        symbolic_axes = (x for x in output.type.tensor_type.shape.dim if not x.dim_value)
        for axis, name in zip(symbolic_axes, ["batch", *names], strict=True):
            axis.dim_param = name
    return model


def _prepend_grid_selection(model: onnx.ModelProto, segmenter: Segmenter) -> onnx.ModelProto:
    """Compute `grid` within the graph, by looking up the nearest aspect ratio."""
    aspects = 2 ** (ASPECT_STEP * np.arange(-MAX_ASPECT_STEPS, MAX_ASPECT_STEPS + 1))
    patch_size = segmenter.model.backbone.patch_size
    constants = {
        "signs": np.array([-1.0, 1]),
        "expected_log_aspects": np.log(aspects),
        "grid_shapes": np.array([segmenter.get_input_size(x)[::-1] for x in aspects.tolist()]) // patch_size,
    }
    selection = onnx.parser.parse_model(_GRID_GRAPH.format(opset=OPSET))
    selection.ir_version = model.ir_version
    selection.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    return onnx.compose.merge_models(selection, model, [(x, x) for x in ("originals", "grid")])


def _pool_adaptively(maps: Tensor, size: list[int]) -> Tensor:
    """Compute `F.adaptive_avg_pool2d` by matrix products. ONNX has no such operator."""

    def create_matrix(source_size: int, size: int) -> Tensor:
        sources, targets = torch.arange(source_size)[:, None] * size, torch.arange(size) * source_size
        overlaps = ((sources + size > targets) & (sources < targets + source_size)).float()
        return overlaps / overlaps.sum(dim=0)

    return create_matrix(maps.shape[-2], size[0]).T @ (maps @ create_matrix(maps.shape[-1], size[1]))
