"""Full fp32 precision on a GPU, as on a CPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

cudnn: Any = torch.backends.cudnn  # Its type annotations omit `fp32_precision`.

_lock = threading.Lock()
_saved_rnn_precisions: list[str] = []
"""The caller's precision of RNNs, once for each open block. The flags are shared by all threads."""


@contextmanager
def disable_tf32_convolutions() -> Iterator[None]:
    """Disable TF32, in which cuDNN by default rounds fp32 convolution inputs to 10 mantissa bits."""
    with _lock:
        has_cuda = torch.cuda.is_available()
        is_needed = has_cuda and (_saved_rnn_precisions or cudnn.conv.fp32_precision == "tf32")
        if is_needed:
            _saved_rnn_precisions.append(next(iter(_saved_rnn_precisions), cudnn.rnn.fp32_precision))
            # Inductor reads this flag, which raises an error after `fp32_precision` alone has been set.
            cudnn.allow_tf32 = False
    try:
        yield
    finally:
        with _lock:
            if is_needed and (rnn_precision := _saved_rnn_precisions.pop()) and not _saved_rnn_precisions:
                cudnn.allow_tf32 = True
                if rnn_precision != "tf32":
                    cudnn.rnn.fp32_precision = rnn_precision
