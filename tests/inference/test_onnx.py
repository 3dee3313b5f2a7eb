"""`fg-dist export --format onnx`."""

import re
import sys

import numpy as np
import pytest
from helpers import ROOT, build_fusion_task, create_noise_image, run_process

import fg_dist
from fg_dist.models.serialization import save_model
from fg_dist.refinement import steps
from fg_dist.transforms.geometry import to_tensor


@pytest.mark.slow
def test_graph_matches_model_at_any_size(tiny_flags, host_flags, run_cli, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    # Tracing takes most of the time, so the loops are short.
    monkeypatch.setattr(steps, "INSTANCE_CONFIG", steps.INSTANCE_CONFIG._replace(num_iterations=1))
    flags = ["--mode=none", "--instances.num_iterations=1", "--instances.depth=1"]
    model = build_fusion_task(*tiny_flags["fusion"], *host_flags["instances"], *flags).model
    save_model(model, tmp_path)
    run_cli("export", tmp_path, "--format=onnx", "--num_slots=3", f"--out={(out := tmp_path / 'out')}")
    assert str(ROOT).encode() not in (out / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(out / "model.onnx")
    segmenter = fg_dist.load(tmp_path, num_slots=3, device="cpu", precision="fp32")
    for batch_size, size in [(1, (64, 64)), (3, (80, 48)), (1, (32, 128))]:
        images = np.stack([to_tensor(create_noise_image(*size, seed)) for seed in range(batch_size)])
        slots, masks, scores, boxes, labels = session.run(None, {"images": images})
        expected = segmenter.segment(images.transpose(0, 2, 3, 1))
        assert (labels == np.stack([x.labels for x in expected])).mean() > 0.99
        np.testing.assert_allclose(masks, np.stack([x.coarse_masks for x in expected]), atol=0.02)
        np.testing.assert_allclose(slots, np.stack([x.slots for x in expected]), atol=0.02)
        assert boxes.shape == (*scores.shape, 4) and boxes[..., 2].max() == size[0]

    create_noise_image(700, 500).save(out / "image.jpg")
    *_, example = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    checks = "import sys; assert 'torch' not in sys.modules and labels.shape == (1, 500, 700)"
    run_process([sys.executable, "-c", example + checks], cwd=out, fork=False)


def test_other_host_is_rejected_by_name(fusion_run, run_failing_cli, tmp_path):
    assert "got dinosaur" in run_failing_cli("export", fusion_run, "--format=onnx", f"--out={tmp_path}")
    assert "requires --format onnx" in run_failing_cli(
        "export", fusion_run, "--image_size=64", f"--out={tmp_path}"
    )
    assert not any(tmp_path.iterdir())
