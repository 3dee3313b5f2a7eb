"""Tasks for Label Studio, with the objects as predicted polygons."""

import json
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from fg_dist.inference.formats.polygons import trace_outline
from fg_dist.inference.progress_log import ImageResult
from fg_dist.inference.regions import Region

DIRECTORY = "label-studio"
TASKS_NAME, CONFIG_NAME = f"{DIRECTORY}/tasks.json", f"{DIRECTORY}/config.xml"
CONFIG = b"""<View>
  <Image name="image" value="$image" zoom="true"/>
  <PolygonLabels name="label" toName="image"><Label value="object"/></PolygonLabels>
</View>
"""


def encode_task(entry: ImageResult, regions: Iterable[Region]) -> str:
    results = [
        {
            "id": f"label-{region.label}",
            "type": "polygonlabels",
            "from_name": "label",
            "to_name": "image",
            "original_height": region.image_shape[0],
            "original_width": region.image_shape[1],
            "score": entry.scores[region.label],
            "value": {"points": (100 * trace_outline(region)).round(4).tolist(), "polygonlabels": ["object"]},
        }
        for region in regions
    ]
    image_path = quote(f"images/{entry.name}.jpg", errors="surrogateescape")
    data = {"image": f"/data/local-files/?d={image_path}"}
    return json.dumps({"data": data, "predictions": [{"model_version": "fg-dist", "result": results}]})


def write_tasks(path: Path, tasks: Iterable[str]) -> None:
    with path.open("w") as file:
        file.write("[")
        file.writelines(",\n" * (index > 0) + task for index, task in enumerate(tasks))
        file.write("]")
