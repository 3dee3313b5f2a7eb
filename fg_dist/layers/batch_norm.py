"""BatchNorm over the tokens of all ranks. PyTorch's `SyncBatchNorm` neither runs on a CPU nor compiles."""

from typing import Any

import torch
from torch import Tensor, nn

from fg_dist.utils.distributed import sum_over_ranks

MOMENTUM, EPS = 0.1, 1e-5


class GlobalBatchNorm(nn.Module):
    """Normalises each channel of (..., C). In training mode, all ranks must call it together."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        if self.training:
            rows = tokens.flatten(0, -2).float()
            local_sums = [torch.full_like(mean, len(rows)), rows.sum(dim=0), rows.square().sum(dim=0)]
            row_count, total, squared_total = _SumOverRanks.apply(torch.stack(local_sums))
            mean = total / row_count
            variance = (squared_total / row_count - mean.square()).clamp_min(0)
            self.running_mean.lerp_(mean.detach(), MOMENTUM)
            self.running_var.lerp_(variance.detach(), MOMENTUM)
        scale = self.weight * (variance + EPS).rsqrt()
        return torch.addcmul(self.bias - mean * scale, tokens.float(), scale).to(tokens.dtype)


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so each term's gradient is a sum over the ranks too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return sum_over_ranks([tensor])[0].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return sum_over_ranks([gradient])[0]
