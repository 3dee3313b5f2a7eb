"""Start Python subprocesses by forking a server that has already imported torch and the other libraries.

A forked process is a real child of its caller, with the requested command line, environment, descriptors and
working directory, so signals, `wait` and `getppid` work as usual. It imports fg_dist afresh, and its own
Python subprocesses, such as a launcher's ranks, are forked too. Unlike executed processes, forked ones have
the same hash seed, have `PRELOADED_MODULES` in `sys.modules`, and skip the teardown of modules at exit.

Any other command is executed as usual, as is one that sets a variable which is read at import.
"""

import _posixsubprocess
import atexit
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import runpy
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

PRELOADED_MODULES = [
    *("torch", "torch._dynamo", "torch.utils.tensorboard", "timm", "deepspeed", "accelerate.commands.launch"),
    *("fsspec", "joblib", "pydantic", "scipy.cluster.hierarchy", "scipy.ndimage", "scipy.optimize"),
    *("docstring_parser", "filelock", "pycocotools.mask", "tqdm.contrib.logging", "webdataset"),
    *("deepspeed.runtime.zero.muon.muon_optimizer", "transformers.integrations.deepspeed"),
]
IMPORT_TIME_PREFIXES = ("PYTHON", "LD_", "LANG", "LC_", "HOME", "XDG_", "OMP_", "HF_", "TORCH_LOGS")
IMPORT_TIME_PREFIXES += ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "TORCHDYNAMO_", "TORCH_COMPILE_")
CONSOLE_SCRIPTS = {Path(sys.executable).with_name(x) for x in ("accelerate", "accelerate-launch", "fg-dist")}
MAX_COMMAND_BYTES, MAX_REQUEST_BYTES, MAX_DESCRIPTORS = 8192, 2**17, 32
PR_SET_CHILD_SUBREAPER = 36

_server_environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
_server_environment["CUDA_VISIBLE_DEVICES"] = ""
_HAS_GPU_DRIVER = Path("/dev/nvidiactl").exists()
_real_fork_exec, _lock = _posixsubprocess.fork_exec, threading.Lock()
_connections = {}
"""The socket to the server, by the ID of the server's parent. No other process can adopt what it forks."""


@dataclass
class Request:
    command: list[str]
    environment: dict[str, str]
    working_directory: str
    descriptors: list[int]
    """The number that each descriptor sent with the request has in the new process."""
    starts_session: bool
    parent_pid: int


@contextmanager
def fork_python_processes():
    """Within the block, `subprocess` and multiprocessing's `spawn` fork Python instead of executing it."""
    with _lock:
        if os.getpid() not in _connections:
            _connections[os.getpid()] = _start_server()
    previous = _set_fork_exec(_fork_or_exec, use_posix_spawn=False)
    try:
        yield
    finally:
        _set_fork_exec(*previous)


def _set_fork_exec(function, use_posix_spawn):
    previous = subprocess._fork_exec, subprocess._USE_POSIX_SPAWN
    subprocess._fork_exec = _posixsubprocess.fork_exec = function
    subprocess._USE_POSIX_SPAWN = use_posix_spawn
    return previous


def _start_server():
    connection, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_end:
        # The padding reserves the memory into which a forked process writes its own command line.
        command = [sys.executable, "-P", __file__, str(server_end.fileno()), "." * MAX_COMMAND_BYTES]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        subprocess.Popen(command, env=_server_environment, pass_fds=[server_end.fileno()], cwd="/", **streams)
    return connection


def _fork_or_exec(*arguments):
    """Replace `_posixsubprocess.fork_exec`, and return the ID of the new process."""
    command, _, _, passed_descriptors, directory, variables, stdin, _, _, stdout, _, stderr = arguments[:12]
    error_pipe, _, starts_session, *_, preexec_function = arguments[13:22]
    command = list(map(os.fsdecode, command))
    if Path(command[0]) in CONSOLE_SCRIPTS:
        command.insert(0, sys.executable)
    environment = dict(os.environ if variables is None else (os.fsdecode(x).split("=", 1) for x in variables))
    directory = Path(os.fsdecode(directory or ".")).absolute()
    if preexec_function or not directory.is_dir() or not _can_fork(command, environment):
        return _real_fork_exec(*arguments)

    descriptors = {index: index if x == -1 else x for index, x in enumerate((stdin, stdout, stderr))}
    descriptors |= {x: x for x in passed_descriptors if x != error_pipe and x > 2}
    request = Request(command, environment, str(directory), list(descriptors), starts_session, os.getpid())
    with _lock, _adopt_orphans():
        connection = _connections[os.getpid()]
        socket.send_fds(connection, [pickle.dumps(vars(request))], list(descriptors.values()))
        return int(connection.recv(32))


def _can_fork(command, environment):
    def select_import_time_variables(variables):
        names = variables.keys() - {"PYTHONPATH"} - (set() if _HAS_GPU_DRIVER else {"CUDA_VISIBLE_DEVICES"})
        return {name: variables[name] for name in names if name.startswith(IMPORT_TIME_PREFIXES)}

    target = _split_options(command)[1]
    return (
        os.getpid() in _connections
        and command[0] == sys.executable
        and len(os.fsencode(" ".join(command))) < MAX_COMMAND_BYTES
        and len(target) > 0
        and (target[0] in ("-c", "-m") or not target[0].startswith("-"))
        and select_import_time_variables(environment) == select_import_time_variables(_server_environment)
    )


def _split_options(command):
    """Return the leading interpreter options that a forked process supports, and the remaining arguments."""
    options, target = [], command[1:]
    while target and target[0] in ("-u", "-P", "-B"):
        options.append(target.pop(0))
    return options, target


@contextmanager
def _adopt_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _fork():
    with warnings.catch_warnings(action="ignore"):  # OpenBLAS has threads, but restarts them after a fork.
        return os.fork()


def _serve(connection):
    """Fork a process for each request until the client exits. Only a forked process returns."""
    while True:
        message, descriptors, *_ = socket.recv_fds(connection, MAX_REQUEST_BYTES, MAX_DESCRIPTORS)
        if not message:
            os._exit(0)
        if intermediate_pid := _fork():
            os.waitpid(intermediate_pid, 0)
            for descriptor in descriptors:
                os.close(descriptor)
            continue
        if _fork():  # This orphans the new process, which the client then adopts.
            os._exit(0)

        request = Request(**pickle.loads(message))
        while os.getppid() != request.parent_pid:
            os.kill(request.parent_pid, 0)  # Raises if the client has exited.
            time.sleep(0.001)
        if request.starts_session:
            os.setsid()
        connection.send(str(os.getpid()).encode())
        connection.close()
        _move_descriptors(descriptors, request.descriptors)

        # Each process has a server of its own, forked before any of its code has run.
        client_end, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if _fork():
            connection.close()
            _connections[os.getpid()] = client_end
            return request
        client_end.close()
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in request.descriptors:  # A pipe's reader would otherwise wait for this server too.
            os.dup2(null, descriptor) if descriptor <= 2 else os.close(descriptor)
        os.close(null)


def _move_descriptors(sources, targets):
    copies = [fcntl.fcntl(source, fcntl.F_DUPFD, max(*sources, *targets) + 1) for source in sources]
    for source in sources:
        os.close(source)
    for copy, target in zip(copies, targets, strict=True):
        os.dup2(copy, target)
        os.close(copy)


def _set_command_line(command):
    """Overwrite the memory that /proc/self/cmdline shows."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(start, b"\0".join(map(os.fsencode, command)).ljust(end - start, b"\0"), end - start)


def _run_request(request):
    """Do what the interpreter does between its start and the end of `request.command`."""
    _set_command_line(request.command)
    _set_fork_exec(_fork_or_exec, use_posix_spawn=False)
    os.chdir(request.working_directory)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()

    options, (target, *arguments) = _split_options(request.command)
    if "-u" in options:
        sys.stdout.reconfigure(line_buffering=True)
    sys.dont_write_bytecode |= "-B" in options
    sys.path[:0] = [str(Path(x).absolute()) for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x]
    importlib.invalidate_caches()
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()
    if "-P" not in options:
        sys.path.insert(0, {"-c": "", "-m": str(Path.cwd())}.get(target, str(Path(target).resolve().parent)))

    sys.modules["fork_server"] = sys.modules["__main__"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if target == "-c":
        sys.argv = [target, *arguments[1:]]
        exec(compile(arguments[0], "<string>", "exec"), vars(main))
    elif target == "-m":
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [target, *arguments]
        runpy.run_path(target, run_name="__main__")


def _run_and_exit(request):
    """Exit as the interpreter does, but without its teardown of the modules, which takes 0.7 s."""
    status = 0
    try:
        _run_request(request)
    except SystemExit as error:
        status = error.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    gc.disable()
    for module_name in PRELOADED_MODULES:
        with suppress(ImportError):
            importlib.import_module(module_name)
    gc.freeze()  # A collection would otherwise copy every page into every forked process.
    gc.enable()
    _run_and_exit(_serve(socket.socket(fileno=int(sys.argv[1]))))
