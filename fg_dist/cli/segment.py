"""`fg-dist segment`."""

from argparse import Namespace

from fg_dist.cli import arguments
from fg_dist.cli.arguments import Commands, add_command
from fg_dist.utils.output import print_result

FORMATS = ("coco", "yolo", "label-studio")
EXTRA_OUTPUTS = {
    "foreground": "Also write the indicator's masks.",
    "slots": "Also write the slot vectors.",
    "coco": "Also write all masks with their boxes and scores, in COCO's formats.",
    "polygons": "Write COCO polygons instead of RLE. Without --format coco, this implies --coco.",
    "cutouts": "Also write each object as a transparent PNG.",
}


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "segment", "Write label maps and overlays for images.", handle_segment)
    arguments.add_model_arguments(parser, precision="auto")
    parser.add_path("images", "PATH", "Image files or directories.", nargs="+")
    parser.add_path("--out", "DIR", "Output directory.", required=True)
    for name, summary in EXTRA_OUTPUTS.items():
        parser.add_switch(f"--{name}", summary)
    summary = "Also write the objects, without the background, for another tool. This may be repeated."
    parser.add_argument("--format", choices=FORMATS, action="append", default=[], help=summary)
    summary = "Lowest score of an object. The default depends on how the model scores its masks."
    parser.add_value("--min_score", "SCORE", summary, type=float)
    summary = "Smallest connected part of an object, as a fraction of the image. Defaults to 0.0005."
    parser.add_value("--min_area", "FRACTION", summary, type=float)


def handle_segment(args: Namespace) -> None:
    from fg_dist.inference.formats.outputs import OutputOptions
    from fg_dist.inference.segment_files import segment_files

    args.coco |= args.polygons and "coco" not in args.format
    extras = [name for name in EXTRA_OUTPUTS if getattr(args, name)]
    with arguments.open_launched_process_group():
        segmenter = arguments.load_segmenter(args)
        object_filter = segmenter.create_object_filter(args.min_score, args.min_area)
        options = OutputOptions(object_filter, extras, sorted(set(args.format)))
        image_count = segment_files(segmenter, args.images, args.out, options, refine=args.refine)
    print_result(f"{args.out}: labels and overlays for {image_count} image(s)")
