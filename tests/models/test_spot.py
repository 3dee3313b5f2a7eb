import json
import os
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from fork_server import fork_python_processes
from helpers import (
    ROOT,
    assert_same_state,
    build_config,
    build_fusion_task,
    build_launch_command,
    get_engine_flags,
    load_metrics,
    parse_sweep_states,
    run_process,
    train,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import fg_dist
from data_shards.reader import Split
from fg_dist.cli import main
from fg_dist.experiments.sweep.grid import expand_grid
from fg_dist.experiments.sweep.spec import read_sweep
from fg_dist.layers.backbone import Backbone, BackboneConfig
from fg_dist.models.hosts.base import HostInputs
from fg_dist.models.hosts.spot import create_patch_orders
from fg_dist.models.import_spot import import_spot
from fg_dist.training.fusion.losses import compute_self_training_loss
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.utils.errors import InputError

IMAGES = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def spot_flags(tiny_flags):
    published_flags = ["--spot.num_orders=9", "--spot.num_heads=2", "--optimizer.clip_by=max"]
    return [
        *tiny_flags["fusion"],
        "--host=spot",
        "--mode=none",
        *published_flags,
        "--optimizer.clip_norm=0.3",
    ]


@pytest.fixture(scope="module")
def first_stage_run(spot_flags, tmp_path_factory):
    return train("fusion", tmp_path_factory.mktemp("first"), *spot_flags)


def test_patch_orders_match_published_orders():
    assert create_patch_orders(2)[:8].tolist() == [
        *([0, 1, 2, 3], [0, 2, 1, 3], [1, 3, 0, 2], [1, 0, 3, 2]),
        *([3, 1, 2, 0], [3, 2, 1, 0], [2, 0, 3, 1], [2, 3, 0, 1]),
    ]
    assert create_patch_orders(4)[8].tolist() == [5, 9, 10, 6, 2, 1, 0, 4, 8, 12, 13, 14, 15, 11, 7, 3]
    assert create_patch_orders(14)[8, :4].tolist() == [90, 104, 105, 91]
    assert all((np.sort(create_patch_orders(grid)) == np.arange(grid**2)).all() for grid in range(1, 9))


@pytest.mark.parametrize("order", range(9))
def test_decoder_is_causal_in_each_order(order, first_stage_run):
    host, slots = (
        fg_dist.load(first_stage_run, device="cpu", precision="fp32").model.host,
        torch.randn(1, 6, 128),
    )
    inputs = HostInputs(None, torch.tensor([order]), features=torch.randn(1, 16, 64))
    sequence = create_patch_orders(4)[order]
    before = host.decode(slots, host.encode(inputs), inputs).masks
    inputs.features[0, sequence[9]] += torch.randn(64)
    changed = (host.decode(slots, host.encode(inputs), inputs).masks != before).any(dim=1)[0]
    assert changed[sequence].tolist() == [False] * 10 + [True] * 6


@given(st.integers(1, 4), st.integers(0, 99))
def test_self_training_loss_is_cross_entropy_of_best_matching(num_slots, seed):
    generator = torch.Generator().manual_seed(seed)
    logits, labels = (
        torch.randn(num_slots, 12, generator=generator),
        torch.randint(num_slots, (12,), generator=generator),
    )

    def compute_total_iou(order):
        pairs = [(labels == label, logits.argmax(dim=0) == slot) for label, slot in enumerate(order)]
        return round(sum(((a & b).sum() / (a | b).sum().clamp_min(1)).item() for a, b in pairs), 5)

    orders = {order: compute_total_iou(order) for order in permutations(range(num_slots))}
    best_losses = [
        F.cross_entropy(logits[list(x)].T, labels) for x, iou in orders.items() if iou == max(orders.values())
    ]
    loss = compute_self_training_loss(logits.softmax(dim=0)[None], labels[None])
    assert any(torch.isclose(loss, expected, atol=1e-5) for expected in best_losses)


@pytest.mark.slow
def test_second_stage_is_equal_under_zero_with_token_cache(spot_flags, first_stage_run, tiny_vit, tmp_path):
    flags = [*spot_flags, f"--teacher={first_stage_run}", "--spot.tuned_blocks=2", "--cache_gib=0"]
    flags += ["--optimizer.name=sgd", "--optimizer.lr=1", "--optimizer.clip_norm=0.001"]
    single_process_run = train("fusion", tmp_path / "single", *flags)
    assert all(line["self_training"] > 0 for line in load_metrics(single_process_run))
    exported, weights = load_file(single_process_run / "model.safetensors"), load_file(tiny_vit)
    assert all(torch.equal(exported[f"backbone.vit.{name}"], x) for name, x in weights.items())
    max_update = (exported["host.blocks.0.mlp.fc1.weight"] - weights["blocks.4.mlp.fc1.weight"]).abs().max()
    assert 0 < max_update < 0.01

    extra_flags = ["--token_cache=always", "--micro_batch_size=2", f"--out={tmp_path / 'zero'}"]
    run_process(build_launch_command("fusion", *flags, *extra_flags, launcher=get_engine_flags("zero2")))
    assert_same_state(tmp_path / "zero", single_process_run, atol=1e-5)
    with pytest.raises(InputError, match="the content of teacher differs"):
        train("fusion", single_process_run, *flags, "--teacher=null")


def test_clip_by_max_limits_largest_gradient(spot_flags, tmp_path):
    flags = [*spot_flags, "--steps=1", "--optimizer.name=sgd", "--optimizer.clip_norm=0.0001"]
    state = load_file(next((train("fusion", tmp_path, *flags) / "checkpoints").iterdir()))
    gradients = [x.abs().max() for name, x in state.items() if name.endswith("/momentum_buffer")]
    assert max(gradients) == pytest.approx(1e-4, rel=1e-3)


def test_ensemble_is_scored_as_extra_source(first_stage_run, small_val, capsys):
    main(["eval", str(first_stage_run), f"--data={small_val}", "--ensemble", "--json", "--refine=regions"])
    assert list(json.loads(capsys.readouterr().out)["sources"]) == [
        "ensemble+regions",
        "ensemble",
        "decoder",
        "slot",
    ]
    default_masks, ensemble_masks = (
        fg_dist.load(first_stage_run, ensemble=x).model.infer(IMAGES).masks for x in (False, True)
    )
    assert torch.equal(default_masks["decoder"], ensemble_masks["decoder"])
    assert not torch.allclose(default_masks["decoder"], ensemble_masks["ensemble"])


def test_ensemble_requires_spot(fusion_run):
    with pytest.raises(InputError, match="requires the SPOT host"):
        fg_dist.load(fusion_run, ensemble=True)


def test_coco_preset_matches_published_recipe(first_stage_run):
    first, second = (
        build_config("fusion", "--preset=coco", "--host=spot", *extra_flags)
        for extra_flags in ([], [f"--teacher={first_stage_run}"])
    )
    total_steps = first.compute_total_steps(118_287)
    assert total_steps == second.compute_total_steps(118_287) == 92_411
    assert [first.optimizer.compute_lr(x, total_steps) for x in (9239, total_steps - 1)] == pytest.approx(
        [4e-4, 4e-7], rel=1e-3
    )
    assert (first.model.host_config.start, first.model.host_config.tuned_blocks, first.view.resize) == (
        "gaussian",
        0,
        "bilinear",
    )
    assert (
        second.model.host_config.start,
        second.model.host_config.tuned_blocks,
        second.optimizer.clip_by,
    ) == ("learned", 4, "max")


@pytest.mark.slow
def test_sweep_runs_both_stages_and_fusion(shards, small_val, tiny_vit, tmp_path, capsys, monkeypatch):
    content = yaml.safe_load((ROOT / "launch/sweeps/spot.yaml").read_text())
    content["out"] = str(tmp_path / "runs")
    content["settings"] |= {"preset": "small", "steps": 2, "image_size": 32, "views.size": 32}
    content["settings"]["allow_collapsed_indicator"] = True
    content["settings"]["data"] = {"train": str(shards / "train"), "val": str(small_val)}
    content["settings"]["backbone"] = {"name": "test_vit", "weights": str(tiny_vit)}
    (file := tmp_path / "sweep.yaml").write_text(yaml.safe_dump(content, sort_keys=False))

    with monkeypatch.context() as patch:  # Never query this machine's own cluster.
        patch.setenv("PATH", "")
        main(["sweep", str(file), "--slurm", "--dry_run"])
    commands = capsys.readouterr().out.splitlines()[-4:]
    assert [line.count("JOB") for line in commands] == [0, 0, 1, 3]
    fused = expand_grid(read_sweep(file))[-1].config
    assert (fused.model.host_config.tuned_blocks, fused.init_from) == (
        1,
        f"{tmp_path}/runs/fusion/model=stage-2,seed=0",
    )
    with fork_python_processes():
        main(["sweep", str(file)])
    assert list(parse_sweep_states(capsys.readouterr().out).values()) == ["finished"] * 4


def create_official_tensors(vit_weights, *, second_stage):
    """Return a state dict in SPOT's layout, for ViT-S/16 at 64 px with five slots of width 32."""
    shapes, frozen = {"bos_tokens": (9, 1, 1, 384)}, load_file(vit_weights)

    def add_shapes(prefix, has_bias, **weights):
        for name, shape in weights.items():
            path = f"{prefix}.{name.replace('__', '.').removeprefix('_')}"
            shapes.update({f"{path}.weight": shape} | ({f"{path}.bias": shape[:1]} if has_bias else {}))

    add_shapes("slot_attn", True, layer_norm=(384,), mlp__0=(384, 384), mlp__2=(384, 384))
    attention_prefix = "slot_attn.slot_attention"
    add_shapes(
        attention_prefix,
        True,
        norm_inputs=(384,),
        norm_slots=(32,),
        norm_mlp=(32,),
        mlp__0=(48, 32),
        mlp__2=(32, 48),
    )
    add_shapes(attention_prefix, False, project_q=(32, 32), project_k=(32, 384), project_v=(32, 384))
    shapes |= {
        f"{attention_prefix}.gru.{x}_{y}": (96, 32)[: 1 + (x == "weight")]
        for x in ("weight", "bias")
        for y in ("ih", "hh")
    }
    for name, width in [("input_proj", 384), ("slot_proj", 32)]:
        add_shapes(name, False, _0=(384, width))
        add_shapes(name, True, _1=(384,))
    add_shapes("dec", True, layer_norm=(384,))
    for block in ("dec.blocks.0", "dec.blocks.1"):
        add_shapes(block, True, ffn_layer_norm=(384,), ffn__0=(1536, 384), ffn__2=(384, 1536))
        for attention_name in ("self_attn", "encoder_decoder_attn"):
            add_shapes(block, True, **{f"{attention_name}_layer_norm": (384,)})
            add_shapes(f"{block}.{attention_name}", False, **{f"proj_{x}": (384, 384) for x in "qkvo"})
    start = (
        {"slots_init.weight": (5, 32)}
        if second_stage
        else {"slot_mu": (1, 1, 32), "slot_log_sigma": (1, 1, 32)}
    )
    shapes |= {f"slot_attn.{name}": shape for name, shape in start.items()}

    tensors = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    tensors |= {f"dec.blocks.{i}.self_attn_mask": torch.ones(16, 16).triu(1).bool() for i in range(2)}
    tensors |= {f"encoder.{name}": x for name, x in frozen.items()}
    if second_stage:
        tensors |= {f"second_encoder.{name}": x for name, x in frozen.items()}
        tensors |= {
            f"encoder.{name}": x + 0.001
            for name, x in frozen.items()
            if name.startswith(("blocks.10", "blocks.11"))
        }
    return tensors


@pytest.mark.slow
def test_imported_checkpoint_is_evaluated_and_fused(dino_weights, dino_flags, small_val, tmp_path, capsys):
    tensors = create_official_tensors(dino_weights, second_stage=True)
    optimizer = {"param_groups": [{"lr": np.float64(4e-4)}]}
    torch.save({"model": tensors, "epoch": 3, "optimizer": optimizer}, tmp_path / "checkpoint.pt.tar")
    main(["import", "spot", str(tmp_path / "checkpoint.pt.tar"), f"--out={tmp_path / 'run'}"])
    main(["eval", str(tmp_path / "run"), f"--data={small_val}"])
    assert "with 5 slots at 64 px\n3 images" in capsys.readouterr().out

    host = fg_dist.load(tmp_path / "run", device="cpu", precision="fp32").model.host
    expected_tensors = [x for name, x in tensors.items() if "encoder." not in name and "mask" not in name]
    expected_tensors += [
        x for name, x in tensors.items() if name.startswith(("encoder.blocks.10", "encoder.blocks.11"))
    ]
    assert torch.equal(
        *(torch.cat([x.flatten() for x in xs]).sort()[0] for xs in (expected_tensors, host.parameters()))
    )
    assert torch.equal(
        host.decoder.layers[1].multihead_attn.in_proj_weight[384:768],
        tensors["dec.blocks.1.encoder_decoder_attn.proj_k.weight"],
    )
    without_host = [x for x in dino_flags["fusion"] if not x.startswith("--host")]
    task = build_fusion_task(*without_host, f"--init_from={tmp_path / 'run'}")
    assert torch.equal(task.model.host.bos, host.bos)


class PickleCanary:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_import_rejects_invalid_files_without_running_code(dino_weights, tmp_path):
    tensors = {
        name.replace("dec.", "tf_dec."): x
        for name, x in create_official_tensors(dino_weights, second_stage=False).items()
    }

    def import_content(content, num_slots=7):
        torch.save(content, tmp_path / "file.pt")
        options = {"num_slots": num_slots, "num_heads": 6, "num_iterations": 3, "backbone": None}
        return import_spot(tmp_path / "file.pt", tmp_path / "run", final_norm=False, **options)

    for content, message in [
        ({**tensors, "mask_token": torch.zeros(3)}, "mask_token is an unexpected key"),
        (
            {name: x for name, x in tensors.items() if name != "slot_proj.1.bias"},
            r"'slot_proj\.1\.bias' is missing",
        ),
        ({**tensors, "input_proj.0.weight": torch.zeros(3, 3)}, r"input_proj\.0\.weight has shape"),
        ({"model": tensors, "args": PickleCanary(tmp_path / "canary")}, "other than tensors and numbers"),
        ([1, 2], "contains no model weights"),
    ]:
        with pytest.raises(InputError, match=message):
            import_content(content)
    with pytest.raises(InputError, match="requires --num_slots"):
        import_content(tensors, None)
    assert [path.name for path in tmp_path.iterdir()] == ["file.pt"]
    assert import_content(tensors).config.host_config.start == "gaussian"
    with pytest.raises(InputError, match="already exists"):
        import_content(tensors)


@pytest.mark.slow
@pytest.mark.parametrize("final_norm", [False, True])
def test_import_infers_final_norm(final_norm, dino_weights, shards, run_cli, tmp_path):
    backbone = Backbone(BackboneConfig("vit_small_patch16_224.dino", dino_weights), pretrained=True)
    images = torch.stack([crop_square_image(x.photo(), 64) for x in Split(shards / "train").read(range(8))])
    features = backbone.compute_features(backbone.forward_trunk(images / 255))
    features = backbone.vit.norm(features) if final_norm else features
    # A decoder first learns the mean of its targets.
    mean = {"dec.layer_norm.weight": torch.zeros(384), "dec.layer_norm.bias": features.mean(dim=(0, 1))}
    torch.save(create_official_tensors(dino_weights, second_stage=False) | mean, tmp_path / "model.pt")
    argv = ["import", "spot", tmp_path / "model.pt", "--num_slots=5"]
    assert ("final norm" in run_cli(*argv, f"--out={tmp_path / 'run'}")) == final_norm
    model = fg_dist.load(tmp_path / "run", device="cpu", precision="fp32").model
    with model.use_inference_mode():
        inputs, vit = model.prepare_inference_inputs(images)
        grouped, encoding = model(inputs, vit)
        loss = model.host.decode(grouped.slots, encoding, inputs).losses["reconstruction"]
    assert loss.item() == pytest.approx(features.var(dim=(0, 1), correction=0).mean().item(), rel=1e-3)
    output = run_cli(*argv, f"--out={tmp_path / 'explicit'}", f"--final_norm={str(not final_norm).lower()}")
    assert ("final norm" in output) != final_norm
