"""Arguments that are common to several commands."""

import os
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from fg_dist.refinement import DEFAULT_REFINEMENT
from fg_dist.utils.allocator import keep_freed_memory
from fg_dist.utils.command import Parser
from fg_dist.utils.launcher import get_launched_world_size

if TYPE_CHECKING:
    from fg_dist.inference.segmenter import Segmenter

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
Commands = Any
"""The result of `add_subparsers`, whose type argparse keeps private."""


def add_command(
    commands: Commands, name: str, summary: str, handler: Callable[[Namespace], None] | None = None
) -> Parser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(command=handler)
    return parser


def add_set_option(parser: Parser, *, reserved: Sequence[str]) -> None:
    """Add `--set NAME=VALUE`, which collects trainer flags and rejects the `reserved` names."""

    def parse_flag(text: str) -> str:
        if (name := text.partition("=")[0]) in reserved:
            raise ArgumentTypeError(f"{name} cannot be set here, since the command's arguments determine it")
        return f"--{text}"

    summary = "Override a config field of the trainers, such as preset=small."
    parser.add_value("--set", "NAME=VALUE", summary, action="append", default=[], type=parse_flag)


def add_plugin_option(parser: Parser) -> None:
    summary = "Custom host or loss that is not installed as a package."
    parser.add_value("--plugin", "MODULE:CLASS", summary, action="append", default=[])


def import_plugins(paths: Sequence[str]) -> None:
    from fg_dist.config.registry import PLUGINS_VARIABLE
    from fg_dist.models.plugins import register

    for path in paths:
        register(path)
        # Child processes need the plug-in too.
        os.environ[PLUGINS_VARIABLE] = f"{os.environ.get(PLUGINS_VARIABLE, '')} {path}"


def add_dry_run_option(parser: Any) -> None:
    summary = "Validate the inputs, and estimate the time and disk usage."
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help=summary)


def add_protocol_option(parser: Parser, *further_choices: str) -> None:
    summary = "Paper whose rules for resizing and ignored pixels apply. Defaults to spot."
    parser.add_argument(
        "--protocol", choices=["spot", "dinosaur", *further_choices], default="spot", help=summary
    )


def add_model_arguments(parser: Parser, *, precision: str = "fp32") -> None:
    parser.add_value("run", "RUN", "Run, checkpoint, export, hub name, `pretrained` or `zero-shot`.")
    parser.add_value("--revision", "NAME", "Branch, tag or commit of a model on the hub.")
    add_plugin_option(parser)
    summary = "Number of masks, overriding the model's. `auto` selects it for each image."
    parser.add_value("--num_slots", "N", summary)
    parser.add_integer("--image_size", "Input image size, overriding the model's.", metavar="PX")
    summary = f"Mask refinement: none, the paper's `regions`, or steps of the default, {DEFAULT_REFINEMENT}."
    parser.add_value("--refine", "STEPS", summary, default=DEFAULT_REFINEMENT)
    summary = "Compute precision. `auto` is the fastest on this hardware. Defaults to %(default)s."
    parser.add_argument("--precision", choices=PRECISIONS, default=precision, help=summary)
    parser.add_switch("--ensemble", "Average SPOT's masks over all patch orders.")


def open_launched_process_group() -> AbstractContextManager[object]:
    """Open a process group if a launcher started several processes."""
    if get_launched_world_size() == 1:
        return nullcontext()
    from fg_dist.engine.distributed import open_process_group

    return open_process_group()


def load_segmenter(args: Namespace) -> "Segmenter":
    """Load the model that the arguments of `add_model_arguments` describe."""
    from fg_dist.inference.loading import load
    from fg_dist.refinement.steps import parse_steps

    parse_steps(args.refine)
    keep_freed_memory()
    options = ("revision", "ensemble", "num_slots", "image_size", "precision")
    return load(args.run, **{name: getattr(args, name) for name in options})
