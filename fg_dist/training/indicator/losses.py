"""The indicator's losses. The first two axes (B, 2) index the image and the view.

Each loss is a mean over images and a sum over the two pairings, so that the losses of micro-batches
add up to that of the global batch. Slot 0 is the foreground f, and slot 1 the background b.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.models.indicator import TEMPERATURE

FOREGROUND, BACKGROUND = 0, 1


def compute_pixel_loss(
    student: Tensor, teacher: Tensor, centre: Tensor, teacher_temperature: float
) -> Tensor:
    """Return L^pixel, the pointwise cross-entropy between each view's student and the other's teacher.

    `student` and `teacher` are P and Q (B, 2, K, g, g), resampled over the overlap. `centre` is (K,).
    """
    target = ((teacher.flip(1) - centre[:, None, None]) / teacher_temperature).softmax(dim=2)
    return 2 * F.cross_entropy(student.flatten(0, 1) / TEMPERATURE, target.flatten(0, 1))


def compute_prototype_moments(teacher: Tensor) -> Tensor:
    """Return the moments (2, C + 1, C) of the teacher's prototypes (B, 2, K, C), summed over images.

    For unit vectors s, (s·b − 1)² + (s·f)² = sᵀ(bbᵀ + ffᵀ)s − 2 s·b + 1. So the mean over all pairs
    of the global batch follows from the means of bbᵀ + ffᵀ, the first C rows, and of b, the last.
    """
    unit = F.normalize(teacher, dim=-1)
    second_moment = torch.einsum("bvkc,bvkd->vcd", unit, unit)
    return torch.cat([second_moment, unit[:, :, BACKGROUND].sum(dim=0)[:, None]], dim=1)


def compute_stuff_loss(student: Tensor, moments: Tensor) -> Tensor:
    """Return L^stuff, which makes backgrounds similar to each other and orthogonal to foregrounds.

    `student` holds prototypes (B, 2, K, C), and `moments` the global batch's mean prototype moments.
    """
    background = F.normalize(student[:, :, BACKGROUND], dim=-1)
    second_moment, first_moment = moments.flip(0)[:, :-1], moments.flip(0)[:, -1]
    projected = torch.einsum("bvc,vcd->bvd", background, second_moment)
    return 2 * (((projected - 2 * first_moment) * background).sum(dim=-1) + 1).mean()


def compute_separation_loss(pair: Tensor) -> Tensor:
    """Return L^sep, the cosine similarity between the two slots' rows of `pair` (B, 2, 2, X)."""
    return 2 * F.cosine_similarity(pair[:, :, FOREGROUND], pair[:, :, BACKGROUND], dim=-1).mean()


def compute_warm_start_loss(scores: Tensor, attention: Tensor, salient_mask: Tensor) -> Tensor:
    """Return the cross-entropy of P and A (B, 2, N, K) against the ViT's `salient_mask` (B, 2, N)."""
    target = torch.where(salient_mask, FOREGROUND, BACKGROUND).flatten()
    log_probabilities = (scores / TEMPERATURE).log_softmax(dim=-1) + (attention + 1e-6).log()
    return 2 * F.nll_loss(log_probabilities.flatten(0, 2), target)
