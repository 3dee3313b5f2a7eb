"""`fg-dist shards`: packing, indexing and verifying."""

import logging
from argparse import Namespace
from importlib import import_module

from data_shards.manifest import SHARD_SIZE
from fg_dist.cli.arguments import Commands, add_command
from fg_dist.utils.command import Parser
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)

SOURCES = {
    "voc": "Pack PASCAL VOC, with a split for each list in ImageSets/Segmentation.",
    "coco": "Pack COCO, or another tool's export in its format, from a directory or an instance file.",
    "movi": "Pack MOVi, from TFDS records or extracted frames.",
    "folder": "Pack any directory of images as OUT/train, and with --val_share also OUT/val.",
}


def add_commands(commands: Commands) -> None:
    shards = add_command(commands, "shards", "Pack images into WebDataset shards, or verify shards.")
    subcommands = shards.add_subparsers(required=True, dest="kind")
    for kind, summary in SOURCES.items():
        _add_packing_arguments(add_command(subcommands, kind, summary, handle_pack), kind)

    summary = "Index a directory of existing WebDataset tars as a split."
    parser = add_command(subcommands, "index", summary, handle_index)
    parser.add_path("directory", "DIR", "Directory of tars.")
    parser.add_value("--photo", "MEMBER", "Member that holds the image, such as rgb.jpg.")

    summary = "Verify the checksums of a split, or of a directory of splits."
    parser = add_command(subcommands, "verify", summary, handle_verify)
    parser.add_value("shards", "SHARDS", "Directory or URL of a split, or a directory of splits.")


def _add_packing_arguments(parser: Parser, kind: str) -> None:
    parser.add_path("source", "SOURCE", "Dataset to read.")
    parser.add_path("out", "OUT", "Output directory, with a subdirectory per split.")
    parser.add_value("--splits", "NAME", "Pack only these splits.", nargs="+")
    parser.add_integer("--shard_size", "Images per shard. Defaults to %(default)s.", default=SHARD_SIZE)
    parser.add_integer("--workers", "Number of processes. Defaults to one per core.")
    summary = "Maximum width and height, for faster loading. Evaluation images keep their size."
    parser.add_integer("--max_side", summary, metavar="PX")
    if kind == "folder":
        parser.add_path("--masks", "DIR", "Directory of masks, named like their images.")
        summary = "Fraction of the images with masks to hold out, such as 0.1."
        parser.add_argument("--val_share", type=float, default=0, help=summary)
        parser.add_integer("--seed", "Seed that selects the held-out images.", default=0)
        parser.add_value("--void", "255|none", "Label value of unlabelled pixels.", type=_parse_void)
    if kind == "coco":
        parser.add_path("--photos", "DIR", "Image directory, if it is not at a default location.")
    if kind != "movi":
        summary = "Whether the masks match the images after EXIF rotation, or their stored pixels."
        parser.add_argument("--drawn_on", choices=["upright", "stored"], help=summary)


def _parse_void(text: str) -> int | str:
    return text if text == "none" else int(text)


def handle_pack(args: Namespace) -> None:
    from data_shards.preview import write_preview
    from data_shards.writer import pack

    names = ("masks", "val_share", "seed", "void", "drawn_on", "photos")
    options = {name: getattr(args, name) for name in names if name in args}
    if args.kind == "movi":
        options["only"] = args.splits or ()
    module_name = "directory_source" if args.kind == "folder" else args.kind
    splits = import_module(f"data_shards.sources.{module_name}").list_splits(args.source, **options)
    if unknown := set(args.splits or ()) - splits.keys():
        raise InputError(f"{args.source} has no split '{min(unknown)}', only {', '.join(splits)}")
    selected = {name: splits[name] for name in args.splits or splits}
    # These are the non-training splits, or all splits if there are none.
    evaluation_splits = [name for name in splits if not name.lower().startswith("train")] or list(splits)
    options = {name: getattr(args, name) for name in ("shard_size", "workers", "max_side")}
    manifests = pack(selected, args.out, source=args.kind, evaluation_splits=evaluation_splits, **options)
    for name, manifest in manifests.items():
        print(f"{args.out / name}: {manifest}")
        if args.max_side and manifest.labelled and name in evaluation_splits:
            log.info("The images with masks in %s keep their size, since --max_side changes scores", name)
        log.info("Preview of the decoded samples: %s", write_preview(args.out / name))


def handle_index(args: Namespace) -> None:
    from data_shards.index import index_tars
    from data_shards.preview import write_preview

    print(f"{args.directory}: {index_tars(args.directory, photo=args.photo)}")
    log.info("Preview of the decoded samples: %s", write_preview(args.directory))


def handle_verify(args: Namespace) -> None:
    from data_shards import reader

    for location, manifest in reader.verify_splits(args.shards).items():
        print(f"{location}: intact, {manifest}")
