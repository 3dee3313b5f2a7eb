"""Reading the launcher's engine, and detecting options that Accelerate ignored."""

__lazy_modules__ = ["accelerate", "accelerate.commands.config.config_args", "accelerate.commands.launch"]

import os
from pathlib import Path

import psutil
from accelerate import DistributedType
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser

from fg_dist.utils.errors import InputError
from fg_dist.utils.launcher import get_launched_world_size, has_launcher

_HINT = "launch with --config_file launch/engines/ddp.yaml, zero1.yaml or zero2.yaml, and without --cpu"


def get_zero_stage() -> int | None:
    """Return the launcher's ZeRO stage, or None without DeepSpeed. Other engines raise `InputError`."""
    if "true" in (os.environ.get("ACCELERATE_USE_FSDP"), os.environ.get("ACCELERATE_USE_MEGATRON_LM")):
        raise InputError(f"FSDP and Megatron are not supported; {_HINT}")
    uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    if arguments := _read_launcher_arguments():
        _validate_launch(arguments, get_launched_world_size(), uses_deepspeed)
    if not uses_deepspeed:
        return None
    stage = int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2))
    if stage not in (1, 2) or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") != "none":
        raise InputError("launch DeepSpeed with --zero_stage 1 or 2, and without a DeepSpeed config file")
    return stage


def _read_launcher_arguments() -> list[str]:
    """Return the arguments of the parent's `accelerate launch` command, which include any ignored options."""
    command = psutil.Process(os.getppid()).cmdline() if has_launcher() else []
    for count, argument in enumerate(command, 1):
        if Path(argument).name in ("launch", "accelerate-launch", "accelerate.commands.launch"):
            return command[count:]
    return []


def _validate_launch(arguments: list[str], world_size: int, uses_deepspeed: bool) -> None:
    flags, _ = launch_command_parser().parse_known_args(arguments)
    process_count, requests_deepspeed = flags.num_processes, flags.zero_stage is not None
    if flags.config_file:
        file_config = load_config_from_file(flags.config_file)
        process_count = process_count or file_config.num_processes
        requests_deepspeed |= file_config.distributed_type == DistributedType.DEEPSPEED
    if requests_deepspeed and not uses_deepspeed:
        raise InputError(f"DeepSpeed was requested, but Accelerate dropped it; {_HINT}")
    if process_count and process_count != world_size:
        hint = _HINT if world_size == 1 else "make --num_processes a multiple of --num_machines"
        problem = f"{process_count} processes were requested, but Accelerate started {world_size}"
        raise InputError(f"{problem}; {hint}")
