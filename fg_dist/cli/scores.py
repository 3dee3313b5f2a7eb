"""The commands that process a whole split: `eval`, `score` and `slots`."""

import json
from argparse import Namespace
from typing import Any

from fg_dist.cli import arguments
from fg_dist.cli.arguments import Commands, add_command
from fg_dist.utils.output import print_result


def add_commands(commands: Commands) -> None:
    eval_parser = add_command(commands, "eval", "Score a run on labelled shards.", handle_eval)
    arguments.add_model_arguments(eval_parser)
    summary = "Score the label maps that any method has written."
    score_parser = add_command(commands, "score", summary, handle_score)
    score_parser.add_path("label_maps", "LABEL_MAPS", "Directory of <image stem>.png.")
    for parser in (eval_parser, score_parser):
        parser.add_value("--data", "SHARDS", "Directory or URL of a labelled split.", required=True)
        arguments.add_protocol_option(parser, *["cutler"] if parser is eval_parser else [])
        parser.add_switch("--json", "Print JSON, with each image's scores.")

    parser = add_command(commands, "slots", "Write the slots of a whole split, for a probe.", handle_slots)
    arguments.add_model_arguments(parser)
    parser.add_value("--data", "SHARDS", "Directory or URL of a split.", required=True)
    arguments.add_protocol_option(parser)
    parser.add_path("--out", "FILE", "NPZ file to create.", required=True)


def handle_eval(args: Namespace) -> None:
    from fg_dist.inference.split_evaluation import evaluate

    with arguments.open_launched_process_group():
        segmenter = arguments.load_segmenter(args)
        report = evaluate(segmenter, args.data, protocol=args.protocol, refine=args.refine)
    _print_report(report, as_json=args.json)


def handle_slots(args: Namespace) -> None:
    import numpy as np

    from fg_dist.inference.split_evaluation import slot_features
    from fg_dist.utils.storage import require_absent, write_atomically

    require_absent(args.out)
    segmenter = arguments.load_segmenter(args)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(args.out, overwrite=False) as temporary_path, temporary_path.open("wb") as file:
        arrays = slot_features(segmenter, args.data, protocol=args.protocol, refine=args.refine)
        np.savez(file, allow_pickle=False, **arrays)
    print(f"{args.out}:", ", ".join(f"{name} {x.shape}" for name, x in arrays.items()))


def handle_score(args: Namespace) -> None:
    from data_shards.reader import Split
    from fg_dist.evaluation.label_maps import score_label_maps

    report = score_label_maps(args.label_maps, Split(args.data), protocol=args.protocol)
    _print_report(report, as_json=args.json)


def _print_report(report: dict[str, Any], *, as_json: bool) -> None:
    from fg_dist.evaluation.summary import format_report

    print_result(json.dumps(report, indent=2) if as_json else format_report(report))
