"""The trainers in `launch/`, and the commands `train`, `fit`, `demo` and `launchers`."""

import shutil
from argparse import REMAINDER, Namespace
from collections.abc import Sequence
from pathlib import Path

from fg_dist.cli.arguments import Commands, add_command, add_dry_run_option, add_set_option
from fg_dist.utils.allocator import keep_freed_memory
from fg_dist.utils.command import run_as_command
from fg_dist.utils.output import print_result


def train(stage: str) -> None:
    """Train `stage` with the config on the process's command line."""
    with run_as_command():
        _train_stage(stage, None)


def _train_stage(stage: str, arguments: Sequence[str] | None) -> None:
    from fg_dist.config.resolution import parse_command
    from fg_dist.training.stages import STAGES

    config_class, build = STAGES[stage]
    config, is_dry_run = parse_command(config_class, stage, arguments)
    tune_allocator()
    if is_dry_run:
        from fg_dist.diagnostics.dry_run.command import estimate_stages

        print_result(estimate_stages([(stage, config)]))
    else:
        from fg_dist.training.run import run_stage

        run_stage(build, config)


def tune_allocator() -> None:
    """Keep freed memory when training on a CPU, where glibc allocates the activations."""
    from fg_dist.engine.hardware import is_cpu_only

    if is_cpu_only():
        keep_freed_memory()


def add_commands(commands: Commands) -> None:
    summary = "Train one stage in this process."
    parser = add_command(commands, "train", summary, lambda args: _train_stage(args.stage, args.flags))
    parser.add_argument("stage", choices=["indicator", "fusion", "vqvae"], help="Stage to train.")
    parser.add_value("flags", "...", "Config flags; see `train STAGE --help`.", nargs=REMAINDER)

    summary = "Pack a directory of images, adapt the pretrained model to them and visualize the masks."
    parser = add_command(commands, "fit", summary, handle_fit)
    parser.add_path("images", "IMAGES", "Directory of training images.")
    parser.add_path("--out", "DIR", "Output directory.", required=True)
    parser.add_switch("--from_scratch", "Train an indicator and a host, instead of adapting `pretrained`.")
    add_set_option(parser, reserved=("out", "data.train"))
    add_dry_run_option(parser)

    parser = add_command(commands, "demo", "Run both stages on built-in generated scenes.", handle_demo)
    parser.add_path("--out", None, "Output directory. Defaults to runs/demo.", default=Path("runs/demo"))

    parser = add_command(commands, "launchers", "Copy launch/ out of an installed fg-dist.", handle_launchers)
    parser.add_path("out", "DIR", "Directory to create.")


def handle_fit(args: Namespace) -> None:
    from fg_dist.diagnostics.dry_run.command import estimate_fit
    from fg_dist.training.fit import fit

    tune_allocator()
    run = estimate_fit if args.dry_run else fit
    print_result(run(args.images, args.out, args.set, from_scratch=args.from_scratch))


def handle_demo(args: Namespace) -> None:
    from fg_dist.training.demo import run_demo

    tune_allocator()
    print(run_demo(args.out))


def handle_launchers(args: Namespace) -> None:
    launch_directory = Path(__file__).parents[1] / "launch"
    shutil.copytree(launch_directory, args.out, ignore=shutil.ignore_patterns("__pycache__"))
    print(f"{args.out}: the trainers, engine configs, SLURM scripts and sweeps")
