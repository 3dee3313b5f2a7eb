"""Enables the fake CUDA device in every Python process that has this directory on PYTHONPATH."""

import atexit
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from fake_cuda import enable_fake_cuda

context = enable_fake_cuda()
context.__enter__()
atexit.register(context.__exit__, None, None, None)
