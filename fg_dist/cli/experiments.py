"""`fg-dist sweep` and `fg-dist report`."""

from argparse import Namespace

from fg_dist.cli import arguments
from fg_dist.cli.arguments import Commands, add_command


def add_commands(commands: Commands) -> None:
    summary = "Train and score a grid of runs, locally or under SLURM."
    parser = add_command(commands, "sweep", summary, handle_sweep)
    parser.add_path("file", "FILE", "YAML file of the sweep.")
    parser.add_switch("--slurm", "Submit the runs as dependent job arrays.")
    arguments.add_set_option(parser, reserved=("out",))
    parser.add_path("--out", "DIR", "Directory for the runs, instead of the file's `out`.")
    modes = parser.add_mutually_exclusive_group()
    arguments.add_dry_run_option(modes)
    modes.add_argument("--status", action="store_true", help="Print the status of each run.")
    arguments.add_plugin_option(parser)

    summary = "Write tables, figures and a web page about runs."
    parser = add_command(commands, "report", summary, handle_report)
    parser.add_path(
        "runs", "RUNS", "Runs, directories of runs, exports, `pretrained` or `zero-shot`.", nargs="+"
    )
    parser.add_path("--out", "DIR", "Output directory.", required=True)
    parser.add_value("--data", "SHARDS", "Split to score on, instead of each run's data.val.")
    summary = "Names of the images of --data to draw. Defaults to six evenly spaced ones."
    parser.add_value("--images", "NAME", summary, nargs="+", default=[])
    arguments.add_protocol_option(parser)
    arguments.add_plugin_option(parser)


def handle_sweep(args: Namespace) -> None:
    from fg_dist.experiments.sweep.command import run_sweep

    run_sweep(args.file, args.set, args.out, slurm=args.slurm, dry_run=args.dry_run, status_only=args.status)


def handle_report(args: Namespace) -> None:
    from fg_dist.experiments.report.command import write_report

    print(write_report(args.runs, args.out, data=args.data, protocol=args.protocol, image_names=args.images))
