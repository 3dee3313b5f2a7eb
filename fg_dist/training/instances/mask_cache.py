"""The training images with their pseudo-masks, which the teacher writes once."""

from collections.abc import Iterator
from pathlib import Path

import safetensors.numpy
import torch

from data_shards.reader import Split
from fg_dist.config.schema import to_values
from fg_dist.engine.runtime import Runtime
from fg_dist.models.fused import FusedModel
from fg_dist.refinement.steps import refine_masks
from fg_dist.training.cache.samples import SampleCache
from fg_dist.training.instances.labelling import MAX_MASKS, LabelledImage, PseudoMasks, extract_pseudo_masks
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.utils.storage import compute_checksum

FORMAT_VERSION = 1
MEMBER = "masks.safetensors"


class PseudoMaskCache(SampleCache):
    """It holds the pixels too, since a scene reads four images in random order."""

    name, progress_label = "pseudo-mask cache", "labelling"
    images_per_shard = 64

    def __init__(
        self, root: Path, split: Split, runtime: Runtime, *, teacher: FusedModel, size: int, margin: float
    ) -> None:
        teacher_key = (to_values(teacher.config.host_config), teacher.config.num_slots, teacher.image_size)
        key = (
            FORMAT_VERSION,
            split.manifest.fingerprint,
            compute_checksum(teacher.state_dict()),
            *teacher_key,
            size,
            margin,
        )
        bytes_per_image = 4 * size**2 + 2 * MAX_MASKS * teacher.backbone.width
        super().__init__(root, split, runtime, key, bytes_per_image=bytes_per_image)
        self.teacher, self.size, self.margin = teacher.to(runtime.device), size, margin
        teacher.use_precision(runtime.dtype)

    def read_image(self, index: int) -> LabelledImage:
        arrays = safetensors.numpy.load(self.read_members(index)[MEMBER])
        return LabelledImage(arrays.pop("pixels"), PseudoMasks(**arrays))

    def compute_samples(self, indices: range, threads: int) -> Iterator[dict[str, bytes]]:
        def load_crops(index: int) -> list[torch.Tensor]:
            image = self.split[index].photo(min_size=max(self.size, self.teacher.image_size))
            return [crop_square_image(image, size) for size in (self.size, self.teacher.image_size)]

        crops, teacher_crops = zip(*self.split.map(load_crops, indices, threads=threads), strict=True)
        prediction = refine_masks(self.teacher.infer(torch.stack(teacher_crops)), "edges", None)
        all_masks = extract_pseudo_masks(prediction, self.size, margin=self.margin)
        for pixels, masks in zip(crops, all_masks, strict=True):
            yield {MEMBER: safetensors.numpy.save({"pixels": pixels.contiguous().numpy(), **masks._asdict()})}
