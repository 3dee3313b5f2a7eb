"""The slot-attention kernels compile for real GPU architectures. These tests need no GPU."""

from itertools import product
from typing import NamedTuple

import pytest
import torch
from helpers import HAS_GPU
from triton_compiler import compile_instead_of_launching, count_spilled_bytes

pytest.importorskip("triton")

from fg_dist import SlotAttention
from fg_dist.kernels import fused_attend, fused_iterate, launch_config

pytestmark = pytest.mark.slow

# Per block. An A100 has more, but sm_86 and sm_89 run the sm_80 code with this limit.
SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}


class Signature(NamedTuple):
    dtype: torch.dtype
    batch_size: int
    num_tokens: int
    num_slots: int
    width: int
    update: str


SIGNATURES = {
    "voc": Signature(torch.bfloat16, 1, 196, 7, 256, "gru"),
    "grouped": Signature(torch.bfloat16, 1024, 196, 2, 256, "add"),
    "movi": Signature(torch.bfloat16, 1, 784, 11, 128, "gru"),
    "many_slots": Signature(torch.float16, 1, 196, 24, 128, "gru"),
    "fp32": Signature(torch.float32, 1, 196, 7, 256, "gru"),
}
# sm_80 has the tighter limit. A machine without a GPU, as in CI, compiles only one signature for sm_90.
TARGETS = [
    (name, x) for name, x in product(SIGNATURES, SHARED_MEMORY_BYTES) if HAS_GPU or x == 80 or name == "voc"
]


@pytest.mark.parametrize("kernel", ["triton", "triton_step"])
@pytest.mark.parametrize(("signature_name", "capability"), TARGETS)
def test_kernel_fits_on_chip(kernel, signature_name, capability, monkeypatch, tmp_path):
    binaries = compile_instead_of_launching(monkeypatch, capability)
    monkeypatch.setattr(launch_config, "is_supported", lambda *_: True)
    dtype, batch_size, num_tokens, num_slots, width, update = SIGNATURES[signature_name]
    keys = torch.empty(batch_size, num_tokens, width, dtype=dtype, requires_grad=True)
    initial_slots = torch.empty(batch_size, num_slots, width)
    if kernel == "triton":
        module = SlotAttention(width, width, 4 * width, update=update)
        slots, _ = fused_iterate.iterate(initial_slots, keys, keys, module)
    else:
        slots, _ = fused_attend.attend(initial_slots, keys, keys, 1e-8)
    torch.autograd.grad(slots.sum(), keys)

    assert [x.name for x in binaries] == ["forward", "backward"]
    for binary in binaries:
        assert binary.metadata.shared <= SHARED_MEMORY_BYTES[capability]
        assert dtype == torch.float32 or "mma" in binary.asm["ptx"], "half precision must use tensor cores"
        assert count_spilled_bytes(binary, tmp_path) == 0
