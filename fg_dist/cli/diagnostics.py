"""The diagnostic commands: `bench`, `bench-quality`, `bench-gpu` and `doctor`."""

from argparse import Namespace
from pathlib import Path

from fg_dist.cli.arguments import Commands, add_command, add_set_option
from fg_dist.utils.allocator import keep_freed_memory

_RESERVED_FIELDS = ("out", "data.train", "data.val")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "bench", "Time fg-dist against a reference implementation.", handle_bench)
    summary = (
        "Benchmarks to run, by default all: loader, eval, segment, clustering, kernel, and the "
        "trainers indicator, fusion, fusion-cached, fast-indicator, fast-fusion and fast-cached, each "
        "optionally with the suffix -bf16."
    )
    parser.add_value("names", "NAME", summary, nargs="*")
    parser.add_value("--data", "SHARDS", "Split whose first images replace the synthetic ones.")
    parser.add_integer("--repeats", "Number of timings after the warm-up. Defaults to 3.", default=3)
    parser.add_switch("--profile", "Also time each step without its loader, and list the top kernels.")
    add_set_option(parser, reserved=_RESERVED_FIELDS)
    parser.add_switch("--json", "Print JSON.")

    summary = "Compare the default config with DINOSAUR, by mBO^i over time."
    parser = add_command(commands, "bench-quality", summary, handle_bench_quality)
    parser.add_value("train", "TRAIN", "Split to train on.")
    parser.add_value("val", "VAL", "Labelled split, of which 50 images are scored.")
    summary = "Maximum training time of each config. Defaults to 60."
    parser.add_argument("--minutes", type=float, default=60, help=summary)
    parser.add_path("--plot", "FILE", "PNG file for a plot of both curves.")
    add_set_option(parser, reserved=_RESERVED_FIELDS)
    parser.add_switch("--json", "Print JSON.")

    summary = "Run the GPU tests, benchmarks and training runs, within a time limit."
    parser = add_command(commands, "bench-gpu", summary, handle_bench_gpu)
    summary = "Sections to run, by default all: tests, doctor, throughput, fast and paper."
    parser.add_value("sections", "SECTION", summary, nargs="*")
    parser.add_path("--out", "DIR", "Output directory.", required=True)
    parser.add_path("--data", "DIR", "Directory with VOCdevkit, and optionally coco/train2017.")
    parser.add_argument("--minutes", type=float, default=25, help="Time limit. Defaults to 25.")
    parser.add_switch("--tiny", "Use tiny models, as for a test on a CPU.")

    summary = "Check that this machine or cluster is ready to train."
    parser = add_command(commands, "doctor", summary, handle_doctor)
    parser.add_value("--data", "SHARDS", "Split to time the loader on, instead of synthetic images.")
    parser.add_path("--out", "DIR", "Directory that will hold the runs.", default=Path())
    add_set_option(parser, reserved=_RESERVED_FIELDS)


def handle_bench(args: Namespace) -> None:
    from fg_dist.benchmarks.command import run_benchmarks

    run_benchmarks(args)


def handle_bench_quality(args: Namespace) -> None:
    from fg_dist.benchmarks.command import run_quality

    run_quality(args)


def handle_bench_gpu(args: Namespace) -> None:
    from fg_dist.benchmarks.gpu_suite.command import run_gpu_suite

    run_gpu_suite(args.sections, args.out, args.data, minutes=args.minutes, is_tiny=args.tiny)


def handle_doctor(args: Namespace) -> None:
    from fg_dist.diagnostics.doctor.command import run_doctor

    keep_freed_memory()
    run_doctor(args.out, args.data, args.set)
