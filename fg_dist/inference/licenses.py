"""The licence of an export. Its model file contains the pretrained ViT, whose terms therefore apply."""

from pathlib import Path
from typing import NamedTuple

from fg_dist.config.downloads import DownloadError, download_file
from fg_dist.models.base import Model
from fg_dist.utils.errors import InputError

LICENSE_FILE = "LICENSE.md"

_PERMISSIVE = ("apache-2.0", "mit", "cc-by-4.0")
"""The licences that allow a derivative work to have another licence."""
_STANDARD = (*_PERMISSIVE, "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "cc-by-sa-4.0")
"""The licences that timm and the hub list under the same identifier, and whose text the hub links to."""
_BASE_FILE_NAMES = ("LICENSE.md", "LICENSE", "LICENSE.txt")


class ExportLicense(NamedTuple):
    metadata: dict[str, str]
    """The `license` fields of the model card's header."""
    notice: str
    """The model card's statement of the ViT's terms, in Markdown."""
    text: bytes | None
    """The content of `LICENSE_FILE`, if the export has one."""


def resolve_license(model: Model, requested_id: str | None, license_file: Path | None) -> ExportLicense:
    """Combine the ViT's licence with the hub identifier `requested_id`, or raise `InputError` on a conflict.

    A non-standard licence needs its text, from `license_file` or else from the ViT's repository on the hub.
    """
    vit_config = model.backbone.vit.pretrained_cfg if model.backbone else {}
    base_id, repository = (vit_config.get("license") or "").lower(), vit_config.get("hf_hub_id")
    text = _read_license_file(license_file) if license_file else None
    if not base_id:
        return ExportLicense({"license": requested_id or "unknown"}, "", text)

    name = model.backbone.name
    base_model = f"[{repository}](https://huggingface.co/{repository})" if repository else name
    notice = f"The file contains the weights of {base_model}, which are under the licence `{base_id}`."
    if base_id in _PERMISSIVE:
        # The licence of a host's other pretrained parts is not recorded.
        default_id = "unknown" if model.get_description().get("pretrained") else base_id
        return ExportLicense({"license": requested_id or default_id}, notice, text)

    hub_id = base_id if base_id in _STANDARD else "other"
    if requested_id not in (None, base_id, hub_id):
        raise InputError(
            f"--license {requested_id} cannot replace {base_id}, the licence of the backbone {name}, whose "
            "weights are part of the export; omit --license"
        )
    notice += " Its terms apply to this model, and to any redistribution of it."
    if base_id in _STANDARD:
        return ExportLicense({"license": base_id}, notice, text)
    return ExportLicense(
        {"license": hub_id, "license_name": base_id, "license_link": LICENSE_FILE},
        f"{notice} Keep [{LICENSE_FILE}]({LICENSE_FILE}) with every copy.",
        text or _download_license(base_id, name, repository or f"timm/{name}"),
    )


def _read_license_file(path: Path) -> bytes:
    if not path.is_file() or not (text := path.read_bytes()).strip():
        raise InputError(f"--license_file {path} must be a non-empty file with the licence's text")
    return text


def _download_license(license_id: str, backbone_name: str, repository: str) -> bytes:
    causes = []
    for file_name in _BASE_FILE_NAMES:
        try:
            return download_file(repository, file_name).read_bytes()
        except DownloadError as error:
            causes.append(error)
    raise InputError(
        f"an export of {backbone_name} must include a copy of its licence, {license_id}, but {causes[0]}; "
        f"save the licence's text from https://huggingface.co/{repository}, and pass it as --license_file"
    )
