"""The `fg-dist` command."""

from collections.abc import Sequence

from fg_dist.cli import diagnostics, experiments, models, scores, segment, shards, training
from fg_dist.cli.arguments import import_plugins
from fg_dist.utils.command import Parser, run_as_command


def build_parser() -> Parser:
    parser = Parser(
        prog="fg-dist",
        description="Find the objects in images, without labels.",
        epilog="On several GPUs, train with `accelerate launch launch/indicator.py`, then launch/fusion.py.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (training, shards, scores, segment, models, experiments, diagnostics):
        module.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `sys.argv` and exit the process, or run `arguments` and return to the caller."""
    with run_as_command(exits_process=arguments is None):
        args = build_parser().parse_args(arguments)
        if paths := getattr(args, "plugin", None):
            import_plugins(paths)
        args.command(args)
