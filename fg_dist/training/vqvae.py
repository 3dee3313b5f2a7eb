"""Training the VQ-VAE whose latents SlotDiffusion denoises. The run directory is a diffusers model."""

__lazy_modules__ = ["accelerate.utils"]

import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import patch_environment
from PIL import Image
from torch import Tensor, nn

from data_shards.reader import Sample, Split
from data_shards.stream import Batch
from fg_dist.engine.task import Task
from fg_dist.engine.trainer import Trainer
from fg_dist.evaluation.visualization import to_pil_images
from fg_dist.layers.pretrained import ComponentLoader, import_diffusers
from fg_dist.training.config import VqvaeConfig
from fg_dist.training.evaluator import VISUALIZED_COUNT, Evaluator
from fg_dist.training.stage import Stage
from fg_dist.transforms.one_view import View, load_view
from fg_dist.utils.distributed import gather_from_ranks, get_rank, get_world_size, run_on_main_rank
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import OutputDirectory
from fg_dist.utils.visualization import create_image_grid, save_visualization

log = logging.getLogger(__name__)


def build_vqvae_stage(config: VqvaeConfig) -> Stage:
    task = VqvaeTask(config)
    return Stage("vqvae", task, VqvaeEvaluator(task.model, View(config.image_size, config.view.resize)))


class VqvaeTask(Task[Tensor]):
    def __init__(self, config: VqvaeConfig) -> None:
        super().__init__()
        self.config = config
        self.model = import_diffusers().VQModel(
            block_out_channels=config.widths,
            down_block_types=["DownEncoderBlock2D"] * len(config.widths),
            up_block_types=["UpDecoderBlock2D"] * len(config.widths),
            layers_per_block=config.depth,
            norm_num_groups=config.num_groups,
            num_vq_embeddings=config.num_codes,
        )
        self.image_loader = partial(load_view, config.view, config.image_size)
        self.lpips = _load_lpips() if config.perceptual else None

    def load_sample(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        return load_view(self.config.view, self.config.image_size, sample, rng, self.runtime.decoder)

    def prepare(self, micro_batches: list[Batch], progress: float) -> list[Tensor]:
        return [batch["pixels"] for batch in micro_batches]

    def compute_losses(self, inputs: Tensor) -> dict[str, Tensor]:
        image = inputs / 127.5 - 1
        output = self.model(image)
        scalars = {"l1": F.l1_loss(output.sample.float(), image), "codes": output.commit_loss}
        if self.lpips:
            scalars["lpips"] = self.config.perceptual * self.lpips(output.sample, image).mean()
        return {"loss": torch.stack(list(scalars.values())).sum(), **scalars}


class VqvaeEvaluator(Evaluator):
    def __init__(self, model: Any, view: View) -> None:
        super().__init__(view.size)
        self.model, self.view = model, view

    @torch.no_grad()
    def reconstruct(self, images: Tensor) -> Tensor:
        """Reconstruct uint8 `images` (B, 3, S, S) as floats in [0, 1]."""
        return (self.model(images.to(self.model.device) / 127.5 - 1).sample.cpu().clamp(-1, 1) + 1) / 2

    def visualize_outputs(self, images: Tensor) -> Image.Image:
        rows = {"image": images / 255, "VQ-VAE": self.reconstruct(images)}
        return create_image_grid({name: to_pil_images(x, self.image_size) for name, x in rows.items()})

    def export_model(self, directory: Path, images: Tensor) -> dict[str, Any]:
        def save_model() -> None:
            with tempfile.TemporaryDirectory() as staging:
                self.model.save_pretrained(staging)
                contents = {path.name: path.read_bytes() for path in Path(staging).iterdir()}
            OutputDirectory(directory, "train").write_files(contents)

        run_on_main_rank(save_model)
        path = directory / "reconstructions.png"
        run_on_main_rank(
            lambda: save_visualization(self.visualize_outputs(images[:VISUALIZED_COUNT]), path, "train")
        )
        return {}

    def restore_model(self, directory: Path) -> None:
        state = run_on_main_rank(lambda: ComponentLoader().load("autoencoder", str(directory)).state_dict())
        self.model.load_state_dict(state)

    def check_validation_data(self, split: Split) -> None:
        """Accept any split, since reconstructions are scored without labels."""

    def score_split(self, split: Split, trainer: Trainer) -> dict[str, Any]:
        self.model.to(trainer.device)
        scores = self.score_sample(split, list(range(len(split))), trainer)
        log.info("%d images, PSNR %.1f dB", len(split), scores["psnr"])
        return {"images": len(split), **scores}

    def score_sample(self, split: Split, indices: list[int], trainer: Trainer) -> dict[str, float]:
        def compute_psnr(index: int) -> float:
            image = self.view.pixels(split[index])[None]
            return -10 * F.mse_loss(self.reconstruct(image), image / 255).log10().item()

        local_indices = indices[get_rank() :: get_world_size()]
        return {"psnr": sum(gather_from_ranks(lambda: sum(map(compute_psnr, local_indices)))) / len(indices)}


def _load_lpips() -> nn.Module:
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

    try:
        # The weights packaged with torchmetrics are in a legacy format, which `weights_only` rejects.
        environment = {"torch_force_no_weights_only_load": "1"}
        with patch_environment(**environment), warnings.catch_warnings(action="ignore"):
            network = LearnedPerceptualImagePatchSimilarity(net_type="vgg").net
    except OSError as error:
        raise InputError(
            f"cannot fetch VGG-16 for LPIPS ({error}); run once on a machine with internet access "
            "and the same home directory, or pass --perceptual 0"
        ) from error
    return network.requires_grad_(False)
