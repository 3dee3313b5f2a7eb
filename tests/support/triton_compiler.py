import re
import subprocess
from types import SimpleNamespace

import triton


def compile_instead_of_launching(monkeypatch, capability=90):
    """Make each launch only compile its kernel for `capability`. Return the list that collects them."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    binaries, launch = [], triton.JITFunction.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *a, warmup, **k: binaries.append(launch(*a, warmup=True, **k))
    )
    return binaries


def count_spilled_bytes(binary, temporary_directory):
    """Return the size of a compiled kernel's stack, which holds its spilled registers."""
    (path := temporary_directory / "kernel.cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])
