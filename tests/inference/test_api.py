"""The Python interface of docs/api.md."""

import nbformat
import numpy as np
import pytest
import torch
import yaml
from fork_server import fork_python_processes
from helpers import ROOT, create_noise_image, load_results
from hypothesis import given
from hypothesis import strategies as st
from nbclient import NotebookClient
from sklearn.metrics import adjusted_rand_score

import fg_dist
from data_shards.reader import Split
from fg_dist.evaluation.metrics import match_objects
from fg_dist.evaluation.protocols import GroundTruth


def test_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    for name in fg_dist.__all__:
        assert getattr(fg_dist, name).__name__ == name
        assert f"fg_dist.{name}" in page


def test_evaluate_reproduces_run_scores(fusion_run, shards):
    report = fg_dist.evaluate(fg_dist.Run(fusion_run), shards / "val")
    recorded = load_results(fusion_run)
    collapse = {name: recorded[name] for name in ("collapsed", "collapse_reasons") if recorded["collapsed"]}
    assert report == {"step": 5, **recorded["val"], **collapse}


def test_unknown_keyword_gets_suggestion():
    with pytest.raises(fg_dist.InputError, match=r"did you mean 'optimizer\.lr'"):
        fg_dist.train("fusion", optimizer={"rl": 1})


def test_soft_masks_match_labels(fusion_run):
    (result,) = fg_dist.load(fusion_run).segment(create_noise_image(90, 50))
    assert result.masks.shape == (len(result.slots), 50, 90)
    np.testing.assert_allclose(result.masks.sum(axis=0), 1, atol=1e-4)
    assert (result.masks.argmax(axis=0) == result.labels).mean() > 0.999


@given(st.integers(0, 1000))
def test_score_is_invariant_to_label_ids(seed):
    rng = np.random.default_rng(seed)
    masks, instances = rng.integers(4, size=(2, 8, 8)), rng.integers(-1, 4, size=(2, 8, 8))
    scores = fg_dist.score(torch.from_numpy(masks), torch.from_numpy(instances))
    expected = [adjusted_rand_score(y[y > 0], x[y > 0]) for x, y in zip(masks, instances, strict=True)]
    assert scores["fg_ari"] == pytest.approx(100 * np.mean(expected))
    assert fg_dist.score(10**9 * masks - 5, 1000 * instances) == scores
    soft = torch.nn.functional.one_hot(torch.from_numpy(masks)).permute(0, 3, 1, 2).float().requires_grad_()
    assert fg_dist.score(soft, instances) == scores


def test_score_matches_manual_computation():
    instances, masks = np.array([[[0, 1, 1, 2]]]), np.array([[[0, 1, 1, 1]]])
    scores = fg_dist.score(masks, instances, classes=instances > 0)
    assert (scores["mbo_i"], scores["mbo_c"]) == pytest.approx((50, 100))


def test_score_rejects_invalid_masks():
    instances, masks = np.array([[[0, 1, 1, 2]]]), np.array([[[0, 1, 1, 1]]])
    for invalid in (masks[..., :2], masks / 2, masks[0]):
        with pytest.raises(fg_dist.InputError):
            fg_dist.score(invalid, instances)


def test_masks_match_best_objects():
    instances, classes = np.array([[0, 3, 3, 5, -1]]), np.array([[0, 7, 7, 9, -1]])
    ious, matched, boxes = match_objects(
        np.array([[0, 1, 1, 1, 1]]), GroundTruth(instances, classes, instances), 3
    )
    assert (ious.tolist(), matched.tolist()) == (pytest.approx([0, 2 / 3, 0]), [0, 7, 0])
    np.testing.assert_allclose(boxes, [[0] * 4, [0.2, 0, 0.6, 1], [0] * 4])


def test_slots_writes_one_row_per_image(fusion_run, shards, run_cli, run_failing_cli, tmp_path):
    argv = ["slots", fusion_run, "--data", shards / "val", "--out", tmp_path / "slots.npz"]
    run_cli(*argv)
    arrays = np.load(tmp_path / "slots.npz")
    assert arrays["slots"].shape == (11, 7, 128)
    assert arrays["names"].tolist() == [x.name for x in Split(shards / "val").read_spaced(11)]
    np.testing.assert_allclose(arrays["areas"].sum(axis=1), 1, atol=1e-5)
    assert ((arrays["classes"] > 0) == (arrays["ious"] > 0)).all()
    assert "already exists" in run_failing_cli(*argv)


def test_slot_attention_ignores_padding():
    torch.manual_seed(0)
    module, tokens = fg_dist.SlotAttention(8, 16, 16), torch.randn(3, 9, 8)
    start, mask = (
        fg_dist.GaussianStart(16)(torch.randn(3, 4, 16)),
        torch.arange(9) < torch.tensor([[9], [5], [0]]),
    )
    padded = module(tokens.masked_fill(~mask[..., None], torch.nan), start, mask=mask)
    for row, token_count in enumerate((9, 5)):
        unpadded = module(tokens[row, None, :token_count], start[row, None])
        torch.testing.assert_close(padded.slots[row], unpadded.slots[0])
        torch.testing.assert_close(padded.attention[row, :token_count], unpadded.attention[0])
    assert not padded.attention[~mask].any()
    padded.slots.sum().backward()
    assert all(x.grad.isfinite().all() for x in module.parameters())


def test_model_card_has_license_and_base_model(fusion_run, run_cli, tmp_path):
    def export_card_header(name, *options):
        run_cli("export", fusion_run, "--out", tmp_path / name, *options)
        return yaml.safe_load((tmp_path / name / "README.md").read_text().split("---")[1])

    assert (
        export_card_header("default").items()
        >= {"license": "apache-2.0", "base_model": "timm/test_vit.r160_in1k"}.items()
    )
    assert export_card_header("override", "--license=mit")["license"] == "mit"


@pytest.mark.slow
def test_notebook_runs(tiny_vit, shards, tmp_path):
    notebook = nbformat.read(ROOT / "docs/quickstart.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    # Every cell runs, with fewer images and a tiny ViT whose masks have a low IoU.
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/scenes").symlink_to(shards)
    backbone = {"name": "test_vit", "weights": str(tiny_vit)}
    cells[0].source += f"\nsettings.update(steps=4, eval_every=2, backbone={backbone})"
    cells[-1].source = cells[-1].source.replace("least_iou=0.5", "least_iou=0.01")
    with fork_python_processes():
        NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert "Step 2, on 11 images" in str(cells[1].outputs)
    assert "image/png" in cells[2].outputs[0].data
    assert "Accuracy: " in str(cells[-1].outputs)


def test_bf16_foreground_is_close_to_fp32(indicator_run):
    images = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    full, half = (fg_dist.load(indicator_run, precision=x).model.infer(images) for x in ("fp32", "bf16"))
    assert half.foreground.dtype == torch.float32
    assert 0 < (full.foreground - half.foreground).abs().max() < 0.02
