"""A fake GPU: a device that reports itself as `cuda:0`, stores CPU tensors and enforces CUDA's rules.

Within `second_device()`, torch reports one GPU, so fg-dist takes its GPU path with no switch for tests.
As on a real GPU:

- mixing its tensors with CPU tensors raises, and so does `.numpy()`;
- autocast follows torch's lists for CUDA;
- some operations reject dtypes and layouts that the CPU accepts;
- collectives run over gloo, but like NCCL reject CPU tensors;
- uninitialized memory is not zero, and a forked process cannot use the device;
- capturing a CUDA graph changes no tensor and forbids synchronization, and a replay skips the Python code.

It counts launches and lists synchronizations. It does not model speed, streams or rounding, and
`torch.compile` cannot trace it. Triton kernels run on it in the interpreter. Another thread can use it within
`torch.cuda.stream`, and that thread's operations are neither counted nor captured.
"""

import ctypes
import gc
import os
import threading
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten, CPU, CUDA = torch.ops.aten, torch.device("cpu"), torch.device("cuda", 0)

# Autograd queries the driver for every tensor whose C++ device is CUDA. XLA is the only other device that
# CUDA's autocast accepts, so the device is XLA in C++ and CUDA in Python.
_CPP_DEVICE = torch.device("xla", 0)
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)

_INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_MATMUL_OPS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution}
_TENSOR_CORE_OPS = {*_MATMUL_OPS, aten._addmm_activation, aten.convolution_backward}
_NORM_OPS = {aten.native_layer_norm, aten.native_group_norm}
_RESIZE_OPS = {aten.upsample_bilinear2d, aten._upsample_bilinear2d_aa, aten.upsample_bicubic2d}
_FUSED_OPTIMIZER_OPS = {aten._fused_sgd_, aten._fused_adamw_}
_ALLOCATION_OPS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_SYNCHRONIZING_TAGS = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.cudagraph_unsafe,
}
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_SEQUENCE_TYPES = (list, tuple)


@dataclass
class DeviceState:
    launch_count: int = 0
    synchronizations: list[str] = field(default_factory=list)
    """The operation and the source line of each synchronization."""
    process_id: int | None = None
    thread_id: int | None = None
    capturing_graph: "_Graph | None" = None
    sync_debug_mode: int | str = 0


_state = DeviceState()
_background_thread_ids = set()
_INTERPRETER_LOCK = threading.RLock()  # Triton's interpreter keeps the state of a launch in globals.


def _is_background_thread():
    return threading.get_ident() in _background_thread_ids


def _is_capturing():
    return _state.capturing_graph is not None and not _is_background_thread()


class FakeCudaTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_xla = CUDA, True, False

    @staticmethod
    def __new__(cls, cpu_tensor):
        self = Tensor._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            cpu_tensor.stride(),
            cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
            device=_CPP_DEVICE,
            _extra_dispatch_keys=_AUTOCAST_KEYS,
        )
        self.cpu_tensor = cpu_tensor
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch_op(op, args, kwargs or {})

    def to(self, *args, **kwargs):
        """Return `self` for the target `cuda`, which C++ would take for another device."""

        def translate_device(value):
            is_cuda = isinstance(value, str | torch.device) and torch.device(value).type == "cuda"
            return _CPP_DEVICE if is_cuda else value

        kwargs = {name: translate_device(x) for name, x in kwargs.items()}
        return super().to(*map(translate_device, args), **kwargs)

    def resize_(self, *size):
        return _swap_tensors(self, FakeCudaTensor(self.cpu_tensor.resize_(*map(int, size))))

    def record_stream(self, _):
        """Do nothing, since all operations are synchronous."""

    def untyped_storage(self):
        return self.cpu_tensor.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"FakeCudaTensor({self.cpu_tensor})"


def _swap_tensors(old, new):
    """Swap the class and content of two tensors, and return `old`."""
    old.__class__, new.__class__ = new.__class__, old.__class__
    old.__dict__, new.__dict__ = new.__dict__, old.__dict__
    torch._C._swap_tensor_impl(old, new)
    return old


def _map_tensors(function, value):
    """Apply `function` to the tensors in nested sequences. Pytree's equivalent is several times slower."""
    if isinstance(value, _SEQUENCE_TYPES):
        return type(value)([_map_tensors(function, x) for x in value])
    return function(value) if isinstance(value, Tensor) else value


def _list_tensors(value):
    _map_tensors((tensors := []).append, value)
    return tensors


class _FactoryMode(TorchDispatchMode):
    """Intercepts the operations that create a tensor on the device with no input there."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _dispatch_op(op, args, kwargs or {})


@cache
class _OpTraits:
    """The properties of an operator, cached because looking them up takes longer than a small operation."""

    def __init__(self, op):
        packet = op.overloadpacket
        self.op, self.is_view, self.is_mutable = op, op.is_view, op._schema.is_mutable
        self.is_inplace_view = torch.Tag.inplace_view in op.tags
        self.is_collective = op.namespace == "c10d" and packet is not torch.ops.c10d.barrier
        self.is_custom = op.namespace == "fg_dist"
        self.is_inplace_copy = packet is aten.copy_
        self.is_copy = self.is_inplace_copy or packet is aten._to_copy
        self.is_indexing = packet in _INDEXING_OPS
        self.is_allocation = packet in _ALLOCATION_OPS
        self.is_norm = packet in _NORM_OPS
        self.is_fused_optimizer = packet in _FUSED_OPTIMIZER_OPS
        self.uses_tensor_cores = packet in _TENSOR_CORE_OPS
        self.requires_float = packet in _MATMUL_OPS or packet in _RESIZE_OPS
        self.always_synchronizes = bool(_SYNCHRONIZING_TAGS.intersection(op.tags))


def _unwrap_arguments(values, wrappers, cpu_inputs):
    """Replace device tensors by their CPU tensors, and collect the inputs of each device."""
    unwrapped = []
    for value in values:
        if isinstance(value, FakeCudaTensor):
            wrappers[id(value.cpu_tensor)] = value
            value = value.cpu_tensor
        elif isinstance(value, _SEQUENCE_TYPES):
            value = _unwrap_arguments(value, wrappers, cpu_inputs)
        elif isinstance(value, Tensor):
            cpu_inputs.append(value)
        unwrapped.append(value)
    return unwrapped


def _dispatch_op(op, args, kwargs):
    traits, wrappers, cpu_inputs, target = _OpTraits(op), {}, [], kwargs.get("device")
    cpu_args, cpu_kwargs = _unwrap_arguments(args, wrappers, cpu_inputs), kwargs
    if kwargs:
        cpu_kwargs = dict(zip(kwargs, _unwrap_arguments(kwargs.values(), wrappers, cpu_inputs), strict=True))
    if traits.is_collective and cpu_inputs:
        raise RuntimeError(f"{op}: NCCL does not accept CPU tensors")
    if not wrappers and not (target and target.type in ("cuda", _CPP_DEVICE.type)):
        return op(*args, **kwargs)

    if traits.is_inplace_copy:
        is_output_cuda, is_blocking = isinstance(args[0], FakeCudaTensor), not (len(args) > 2 and args[2])
    else:
        is_output_cuda, is_blocking = not (target and target.type == "cpu"), not kwargs.get("non_blocking")
    _validate_arguments(traits, args, cpu_inputs)
    if not _is_background_thread():
        if traits.is_indexing:
            synchronizes = any(x.is_cpu or x.dtype == torch.bool for x in args[1] if x is not None)
        elif traits.is_copy:
            synchronizes = not is_output_cuda or (is_blocking and cpu_inputs)
        else:
            synchronizes = traits.always_synchronizes
        if synchronizes:
            _record_synchronization(op)
        _state.launch_count += not (traits.is_view or traits.is_allocation)

    if target:
        cpu_kwargs["device"] = CPU
    if _is_capturing() and not (traits.is_view or traits.is_inplace_view):
        result = _state.capturing_graph.capture_op(traits, cpu_args, cpu_kwargs, constants=cpu_inputs)
    else:
        result = _execute_op(traits, cpu_args, cpu_kwargs)
    if traits.is_inplace_view:  # `unsqueeze_`, for example, must also change the wrapper's shape.
        return return_and_correct_aliasing(op, args, kwargs, args[0])
    if not is_output_cuda:
        return result
    if traits.is_allocation and result.is_floating_point():
        result.fill_(torch.nan)
    if traits.is_view:
        return _map_tensors(FakeCudaTensor, result)
    return _map_tensors(lambda x: wrappers[id(x)] if id(x) in wrappers else FakeCudaTensor(x), result)


def _execute_op(traits, args, kwargs):
    op = traits.op
    if traits.is_custom:
        with _INTERPRETER_LOCK:
            return op(*args, **kwargs)
    if not traits.uses_tensor_cores or (dtype := args[0].dtype) not in _HALF_DTYPES:
        return op(*args, **kwargs)
    if any(x.dtype != dtype for x in args if isinstance(x, Tensor)):
        return op(*args, **kwargs)  # This raises torch's error for mixed dtypes.
    # Tensor cores accumulate in fp32. That is also far faster on a CPU without half-precision instructions.
    fp32_args = [x.float() if isinstance(x, Tensor) else x for x in args]
    if "out" in kwargs:
        options = {name: x for name, x in kwargs.items() if name != "out"}
        return kwargs["out"].copy_(op.overloadpacket(*fp32_args, **options))
    return _map_tensors(lambda x: x.to(dtype), op(*fp32_args, **kwargs))


def _validate_arguments(traits, args, cpu_inputs):
    op = traits.op
    if os.getpid() != _state.process_id:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if not cpu_inputs or traits.is_copy:
        mixes_devices = False
    elif traits.is_indexing:  # CPU indices may index a device tensor, but not the reverse.
        mixes_devices = args[0].is_cpu or any(x.is_cpu and x.ndim for x in args[2:3])
    else:  # A scalar may be on the CPU, unless it is mutated.
        mutates_cpu_tensor = traits.is_mutable and isinstance(args[0], Tensor) and args[0].is_cpu
        mixes_devices = mutates_cpu_tensor or any(x.ndim for x in cpu_inputs)
    if mixes_devices:
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device, but found cuda:0 and cpu")
    if traits.requires_float and not args[0].is_floating_point():
        raise NotImplementedError(f"{op} is not implemented on CUDA for {args[0].dtype}")
    if traits.is_norm and len(dtypes := {x.dtype for x in _list_tensors(args)}) > 1:
        raise RuntimeError(f"{op}: on CUDA, the input and the weights must have one dtype; got {dtypes}")
    if traits.is_fused_optimizer:
        for group in zip(*(x for x in args[:4] if isinstance(x, list) and x), strict=True):
            if len({tuple(s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1) for x in group}) > 1:
                raise RuntimeError(f"{op}: parameters, gradients and moments must have the same strides")


def _record_synchronization(op):
    if _state.capturing_graph:
        raise RuntimeError(f"{op}: operation not permitted when stream is capturing")
    if _state.sync_debug_mode:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    locations = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
    _state.synchronizations.append(f"{op} at {next((x for x in locations if '/fg_dist/' in x), 'a test')}")


class _Event:
    """Times 10 microseconds per launch, as in a launch-bound step."""

    def __init__(self, **_):
        self.launch_count = None

    def record(self, stream=None):
        self.launch_count = _state.launch_count

    def query(self):
        return True

    def wait(self, stream=None):
        """Do nothing, since all operations are synchronous."""

    def synchronize(self):
        if not _is_background_thread():
            _state.synchronizations.append("Event.synchronize")

    def elapsed_time(self, end_event):
        return (end_event.launch_count - self.launch_count) / 100


class _Stream:
    def __init__(self, *_, **__):
        pass

    def wait_stream(self, _):
        """Do nothing, since all operations are synchronous."""

    wait_event = wait_stream

    def synchronize(self):
        if not _is_background_thread():
            _state.synchronizations.append("Stream.synchronize")


@contextmanager
def _use_stream(_):
    if threading.get_ident() == _state.thread_id or _is_background_thread():
        yield
        return
    _background_thread_ids.add(threading.get_ident())
    torch._C._set_only_lift_cpu_tensors(True)  # Thread-local, like the mode stack.
    # `with _FactoryMode()` would also save and restore process-wide flags, on which two threads would race.
    torch._C._push_on_torch_dispatch_stack(_FactoryMode())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        _background_thread_ids.remove(threading.get_ident())


class _Graph:
    """Operations on fixed addresses, with the Python scalars and CPU tensors that they had at capture."""

    def __init__(self):
        self.operations, self.undo_log = [], []

    def capture_op(self, traits, args, kwargs, *, constants):
        def freeze_input(tensor):
            return tensor.clone() if any(tensor is x for x in constants) else tensor.detach()

        mutated = []
        if traits.is_mutable:
            parameters = traits.op._schema.arguments
            by_name = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
            mutated = [by_name.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
            self.undo_log += [(x.detach(), x.clone()) for x in _list_tensors(mutated)]
        static_args = _map_tensors(freeze_input, args)
        static_kwargs = {name: _map_tensors(freeze_input, x) for name, x in kwargs.items()}
        result = _execute_op(traits, args, kwargs)
        static_outputs = [] if mutated else [x.detach() for x in _list_tensors(result)]
        self.operations.append((traits, static_args, static_kwargs, static_outputs))
        return result

    @contextmanager
    def capture(self, **_):
        _state.capturing_graph = self
        try:
            yield
        finally:
            _state.capturing_graph = None
        for tensor, previous_value in reversed(self.undo_log):
            tensor.copy_(previous_value)

    def replay(self):
        _state.launch_count += 1
        with torch.no_grad(), torch._C._DisableTorchDispatch():  # All tensors here are plain CPU tensors.
            for traits, args, kwargs, static_outputs in self.operations:
                outputs = _list_tensors(_execute_op(traits, args, kwargs))
                for static_output, output in zip(static_outputs, outputs, strict=False):
                    static_output.copy_(output)


def _decode_jpegs(contents, mode, device):
    from torchcodec._core.ops import decode_jpeg

    if not all(x.is_cpu for x in contents):
        raise RuntimeError("nvJPEG requires the encoded JPEGs on the CPU")
    return [decode_jpeg(x, mode).contiguous().to(device, non_blocking=True) for x in contents]


@torch.no_grad()
def _convert_module(module, convert, recurse=True):
    """Convert parameters in place, as on CUDA, although here their class changes too."""
    for parameter in module.parameters(recurse):
        if (converted := convert(parameter)) is not parameter:
            _swap_tensors(parameter, torch.nn.Parameter(converted, parameter.requires_grad))
    for submodule in module.modules() if recurse else [module]:
        submodule._buffers.update({name: convert(x) for name, x in submodule.named_buffers(recurse=False)})
    return module


def _run_backward_on_this_thread(*args, run_backward=torch.autograd._engine_run_backward, **kwargs):
    with torch.autograd.set_multithreading_enabled(False):  # Autograd has no thread for this device.
        return run_backward(*args, **kwargs)


def _init_gloo(*, backend, init_process_group=torch.distributed.init_process_group, **options):
    assert backend == "nccl"
    init_process_group("gloo", **options)


def _create_stub(return_value):
    return lambda *_, **__: return_value


_RETURN_VALUES = {
    "torch.cuda.is_available": True,
    "torch.cuda.device_count": 1,
    "torch.cuda.current_device": 0,
    "torch.cuda.is_bf16_supported": True,
    "torch._C._cuda_clearCublasWorkspaces": None,
    "torch.cuda.current_stream": _Stream(),
    "torch.cuda.empty_cache": None,
    "torch.cuda.graph_pool_handle": (0, 1),
    "torch.cuda.memory_allocated": 0,
    "torch.cuda.get_device_name": "Fake CUDA device",
    "torch.cuda.get_device_capability": (8, 0),
    "torch.cuda.mem_get_info": (2**36, 2**36),
    "torch.cuda.max_memory_allocated": 0,
    "torch.cuda.reset_peak_memory_stats": None,
    "torch.cuda.set_device": None,
    "torch.cuda.synchronize": None,
    "torch.cuda._lazy_init": None,
    "torch.cuda._exchange_device": -1,
    "torch.cuda._maybe_exchange_device": -1,
    "torch.distributed.distributed_c10d._get_object_coll_device": "cuda",
    "torch.accelerator.current_device_index": 0,
    "torch.accelerator.set_device_index": None,
}


_REPLACEMENTS = {
    "torch.cuda.Event": _Event,
    "torch.cuda.Stream": _Stream,
    "torch.cuda.stream": _use_stream,
    "torch.cuda.CUDAGraph": _Graph,
    "torch.cuda.graph": _Graph.capture,
    "torch.cuda.is_current_stream_capturing": _is_capturing,
    "torch.cuda.get_sync_debug_mode": lambda: _state.sync_debug_mode,
    "torch.cuda.set_sync_debug_mode": lambda mode: setattr(_state, "sync_debug_mode", mode),
    "torch.Tensor.pin_memory": lambda self: self,
    "torch.distributed.init_process_group": _init_gloo,
    "torch.nn.Module._apply": _convert_module,
    "torchcodec.decoders._image_decoders._decode_jpegs_cuda": _decode_jpegs,
}


def _install_device_guards():
    """Register no-op device guards, since CUDA's needs a driver and XLA's needs torch_xla."""
    torch._C._ensureCUDADeviceGuardSet()
    library = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10.so")
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    device_types = torch._C._autograd.DeviceType
    guards[int(device_types.XLA)] = guards[int(device_types.Meta)]


@contextmanager
def enable_fake_cuda():
    """Enable the fake device within the block, and yield its `DeviceState`."""
    _install_device_guards()
    _state.process_id, _state.thread_id = os.getpid(), threading.get_ident()
    with ExitStack() as stack:
        if not gc.get_freeze_count():
            # The GPU path calls `gc.collect`, which would scan the imported modules for 0.5 s each time.
            gc.freeze()
            stack.callback(gc.unfreeze)
        for name, return_value in _RETURN_VALUES.items():
            stack.enter_context(patch(name, _create_stub(return_value)))
        for name, replacement in _REPLACEMENTS.items():
            stack.enter_context(patch(name, replacement))
        # This turns `torch.tensor(..., device=)` into a copy that the mode intercepts.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(patch("torch.autograd._engine_run_backward", _run_backward_on_this_thread))
        stack.enter_context(_FactoryMode())
        yield _state
