"""The commands that convert and download weights: `export`, `import` and `weights`."""

from argparse import Namespace
from typing import get_args

from fg_dist.cli.arguments import Commands, add_command, add_plugin_option
from fg_dist.utils.errors import InputError


def add_commands(commands: Commands) -> None:
    summary = "Write a run's model and its card for the Hugging Face hub."
    parser = add_command(commands, "export", summary, handle_export)
    parser.add_value("run", "RUN", "Run, finished or not, a checkpoint, a hub name or `pretrained`.")
    parser.add_path("--out", "DIR", "Directory to create.", required=True)
    summary = "`onnx` adds model.onnx, which runs without PyTorch, for the host `instances`."
    parser.add_argument("--format", choices=["safetensors", "onnx"], default="safetensors", help=summary)
    parser.add_value("--num_slots", "N", "Number of masks of model.onnx, overriding the model's.")
    parser.add_integer("--image_size", "Input size of model.onnx, overriding the model's.", metavar="PX")
    summary = "Hub ID of the model's licence. Defaults to the ViT's, which must permit any other."
    parser.add_value("--license", "ID", summary)
    summary = "Text of the licence. A ViT's custom licence, such as DINOv3's, is downloaded by default."
    parser.add_path("--license_file", "FILE", summary)
    add_plugin_option(parser)

    summary = "Convert another project's checkpoint into a run."
    parser = add_command(commands, "import", summary, handle_import)
    parser.add_argument("project", choices=["spot"], help="Project that wrote the checkpoint.")
    parser.add_path("checkpoint", "CHECKPOINT", "Checkpoint file.")
    parser.add_path("--out", "RUN", "Directory to create.", required=True)
    parser.add_integer("--num_slots", "Number of slots, for a checkpoint of the first stage.")
    parser.add_integer("--num_heads", "Number of attention heads in the decoder. Defaults to 6.", default=6)
    parser.add_integer("--num_iterations", "Number of slot attention iterations. Defaults to 3.", default=3)
    parser.add_value("--backbone", "NAME", "ViT in timm. Defaults to the DINO that matches the checkpoint.")
    summary = "Value of SPOT's --encoder_final_norm. By default it is inferred from the decoder."
    parser.add_argument("--final_norm", choices=["true", "false"], help=summary)

    summary = "Download backbones now, for nodes without internet."
    parser = add_command(commands, "weights", summary, handle_weights)
    parser.add_value(
        "names",
        "NAME",
        "Presets, ViTs in timm, `pretrained` or `zero-shot`. Defaults to all presets.",
        nargs="*",
    )


def handle_export(args: Namespace) -> None:
    from fg_dist.config.schema import from_values
    from fg_dist.inference.export import export_for_hub
    from fg_dist.models.base import SizeOverrides

    sizes = from_values(SizeOverrides, {"num_slots": args.num_slots, "image_size": args.image_size})
    if sizes.overrides and args.format != "onnx":
        raise InputError(f"--{min(sizes.overrides)} requires --format onnx")
    options = {"licence": args.license, "license_file": args.license_file}
    *names, last = export_for_hub(
        args.run, args.out, **options, onnx_sizes=sizes if args.format == "onnx" else None
    )
    print(f"{args.out}: {', '.join(names)} and {last}")


def handle_import(args: Namespace) -> None:
    from fg_dist.models.import_spot import import_spot

    overrides = {x: getattr(args, x) for x in ("num_slots", "num_heads", "num_iterations", "backbone")}
    final_norm = {"true": True, "false": False}.get(args.final_norm)
    config = import_spot(args.checkpoint, args.out, final_norm=final_norm, **overrides).config
    sizes = f"{config.num_slots} slots at {config.image_size} px"
    norm = ", after the encoder's final norm" if vars(config.host_config)["final_norm"] else ""
    print(f"{args.out}: SPOT on {config.backbone.name}, with {sizes}{norm}")


def handle_weights(args: Namespace) -> None:
    from fg_dist import pretrained
    from fg_dist.config.resolution import Preset, load_config
    from fg_dist.layers.backbone import Backbone, find_cached_weights
    from fg_dist.layers.config import BackboneConfig
    from fg_dist.models import zero_shot
    from fg_dist.training.indicator.config import IndicatorConfig

    def resolve_backbone_name(name: str) -> str:
        if name == zero_shot.NAME:
            return zero_shot.BACKBONE
        if name == pretrained.NAME:
            return pretrained.BACKBONE
        if name in get_args(Preset):
            return load_config(IndicatorConfig, "indicator", [{"preset": name}]).model.backbone.name
        return BackboneConfig(name).name

    for name in dict.fromkeys(map(resolve_backbone_name, args.names or get_args(Preset))):
        Backbone(BackboneConfig(name), pretrained=True)
        print(f"{name}: {find_cached_weights(name) or 'fetched'}")
