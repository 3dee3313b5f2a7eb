"""`fg-dist report`, on real runs and on copies of them with other seeds, names and scores."""

import csv
import json
import re
import shutil
from html.parser import HTMLParser

import pytest
import yaml
from helpers import ROOT, load_results, train
from PIL import Image

from data_shards.reader import Split
from fg_dist.cli import main
from fg_dist.experiments.report.figures import IMAGE_SIZE, bin_by_foreground_size
from fg_dist.experiments.report.groups import find_runs, group_runs
from fg_dist.experiments.report.published_scores import get_published_scores
from fg_dist.experiments.report.tables import build_summary_table
from fg_dist.experiments.sweep.grid import expand_grid
from fg_dist.experiments.sweep.spec import read_sweep

SPECIAL_CHARACTERS = "=a|b_$x$ <script>&{%}"


def copy_run(source, target, *, overrides=(), inputs=(), scores=(), collapsed=False, finished=True):
    target.mkdir(parents=True)
    (target / "model.safetensors").symlink_to(source / "model.safetensors")
    shutil.copy(source / "masks.png", target)
    config = yaml.safe_load((source / "config.yaml").read_text())
    (target / "config.yaml").write_text(yaml.safe_dump(config | {"out": str(target)} | dict(overrides)))
    source_inputs = json.loads((source / "inputs.json").read_text())
    (target / "inputs.json").write_text(json.dumps(source_inputs | dict(inputs)))
    if finished:
        val_scores = load_results(source)["val"] | dict(scores)
        (target / "results.json").write_text(json.dumps({"collapsed": collapsed, "val": val_scores}))
    return target


def build_tables(root):
    """Return each summary table of the runs under `root`, as {run name: {column: cell}}."""
    tables = [build_summary_table(title, groups) for title, groups in group_runs(find_runs([root])).items()]
    return [{line[0]: dict(zip(x.header, line, strict=True)) for line in x.lines[1:]} for x in tables]


def test_seeds_are_averaged_with_notes_on_failures(fusion_run, indicator_run, tmp_path):
    for seed, mbo in enumerate([30, 34, None]):
        parent_run = copy_run(
            indicator_run, tmp_path / f"indicator/seed={seed}", overrides={"seed": seed}, collapsed=seed == 0
        )
        copy_run(
            fusion_run,
            tmp_path / f"fusion/model=a,seed={seed}",
            overrides={"seed": seed, "indicator": str(parent_run)},
            inputs={"indicator": f"weights {seed}"},
            scores={"mbo_i": mbo},
            collapsed=seed == 1,
            finished=bool(mbo),
        )
    copy_run(fusion_run, tmp_path / "fusion/model=b,seed=0", overrides={"num_slots": 3})
    (table,) = build_tables(tmp_path)
    assert table.keys() == {"indicator", "fusion/model=a", "fusion/model=b"}
    assert (table["fusion/model=a"]["Seeds"], table["fusion/model=a"]["mBO^i"]) == ("2", "32.0 ± 2.8")
    assert (
        table["fusion/model=a"]["Notes"]
        == "1 of 3 collapsed; 1 of 3 on a collapsed indicator; 1 of 3 unfinished"
    )


def test_tables_are_split_by_protocol_and_data(fusion_run, tmp_path):
    copy_run(fusion_run, tmp_path / "a")
    copy_run(fusion_run, tmp_path / "b", scores={"protocol": "dinosaur"})
    copy_run(fusion_run, tmp_path / "c", scores={"data": "other images"})
    copy_run(fusion_run, tmp_path / "d", inputs={"data.train": "other training images"})
    copy_run(fusion_run, tmp_path / "e", overrides={"steps": 9}, finished=False)
    tables = build_tables(tmp_path)
    assert [[row.get("Seeds") for row in table.values()] for table in tables] == [["1"]] * 4 + [[None]]


def test_published_scores_require_matching_experiment(fusion_run, tmp_path):
    for name, source, num_slots in [("a", "coco", 7), ("b", "coco", 2), ("c", "scenes", 7)]:
        scores = {"source": source, "data": source}
        copy_run(fusion_run, tmp_path / name, overrides={"num_slots": num_slots}, scores=scores)
    assert list(map(get_published_scores, find_runs([tmp_path]))) == [
        (48.4, 31.2, 40.1),
        *[(None, None, None)] * 2,
    ]


def test_run_name_is_escaped_in_every_format(fusion_run, tmp_path):
    copy_run(fusion_run, tmp_path / "runs" / SPECIAL_CHARACTERS)
    main(["report", str(tmp_path / "runs"), f"--out={(report_directory := tmp_path / 'report')}"])

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((report_directory / "index.html").read_text())
    assert SPECIAL_CHARACTERS in texts and "script" not in dict(tags)
    assert [dict(x)["src"][:11] for tag, x in tags if tag == "img"] == ["data:image/"] * 3
    (row,) = csv.DictReader((report_directory / "1-summary.csv").read_text().splitlines())
    assert (row["Run"], float(row["mBO^i"])) == (
        f"'{SPECIAL_CHARACTERS}",
        load_results(fusion_run)["val"]["mbo_i"],
    )
    assert r"| =a\|b\_\$x\$ \<script\>\&{%} |" in (report_directory / "tables.md").read_text()
    header, line = [
        x for x in (report_directory / "tables.tex").read_text().splitlines() if x.endswith(r"\\")
    ][:2]
    assert len(re.findall(r"(?<!\\)&", line)) == header.count("&") and r"mBO$^i$" in header
    assert line.startswith(r" =a\textbar{}b\_\$x\$ \ensuremath{<}script\ensuremath{>}\&\{\%\} &")


def test_rescoring_leaves_run_unchanged(indicator_run, shards, tmp_path):
    before = load_results(indicator_run)
    flags = [f"--out={tmp_path}", f"--data={shards / 'train'}", "--protocol=dinosaur"]
    main(["report", str(indicator_run), *flags])
    assert re.search("scored on 20 images .* protocol dinosaur", (tmp_path / "tables.md").read_text())
    assert load_results(indicator_run) == before


def test_directory_without_runs_is_rejected(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path), f"--out={tmp_path / 'report'}"])
    assert "holds no run" in capsys.readouterr().err


def test_scores_are_binned_by_foreground_fraction():
    fractions, scores = {"a": 0.05, "b": 0.15, "c": 1.0, "d": 0.0}, {"a": 10, "b": 20, "c": 70, "d": None}
    report = {"foreground_shares": fractions, "per_image": {name: {"mbo_i": x} for name, x in scores.items()}}
    assert bin_by_foreground_size(report, "mbo_i").tolist() == pytest.approx(
        [15, *[float("nan")] * 3, 70], nan_ok=True
    )


@pytest.mark.parametrize(("name", "counts"), [("small-tables", (6, 10)), ("small-hosts", (1, 15))])
def test_shipped_sweeps_deduplicate_indicators(name, counts):
    sweep = read_sweep(ROOT / f"launch/sweeps/{name}.yaml")
    del sweep.grid["seed"]
    stages = [run.stage for run in expand_grid(sweep)]
    assert (stages.count("indicator"), stages.count("fusion")) == counts


def test_unfinished_run_gets_charts_of_logged_metrics(tiny_flags, shards, run_cli, tmp_path):
    def get_chart_names(name, *flags):
        run = train("indicator", tmp_path / name, *tiny_flags["indicator"], *flags)
        (run / "results.json").unlink()
        run_cli("report", run, "--out", tmp_path / name / "report")
        return sorted(path.stem for path in (tmp_path / name / "report").glob("*.png"))

    assert get_chart_names("validated", f"--data.val={shards / 'val'}", "--eval_every=2") == [
        "1-losses",
        "1-scores",
    ]
    assert get_chart_names("unvalidated") == ["1-losses"]
    assert get_chart_names("one-step", "--steps=1") == []


def test_export_is_a_row_beside_runs(fusion_run, small_val, run_cli, run_failing_cli, tmp_path):
    run_cli("export", fusion_run, f"--out={(export := tmp_path / 'export')}")
    argv = ["report", fusion_run, export, f"--out={tmp_path / 'report'}"]
    assert "requires --data" in run_failing_cli(*argv)
    assert "has no image missing" in run_failing_cli(*argv, f"--data={small_val}", "--images", "missing")
    run_cli(*argv, f"--data={small_val}", "--images", f"{Split(small_val)[2].name}.jpg")
    run_row, export_row = csv.DictReader((tmp_path / "report/1-summary.csv").read_text().splitlines())
    assert (export_row["Run"], export_row["mBO^i"]) == (str(export), run_row["mBO^i"])
    assert Image.open(tmp_path / "report/1-masks.png").width < 2 * IMAGE_SIZE
    for name in ("masks", "losses"):
        assert (tmp_path / f"report/1-{name}.pdf").read_bytes().startswith(b"%PDF")
    run_cli("report", export, f"--data={small_val}", f"--out={tmp_path / 'alone'}")
    assert "Scored on 3 images" in (tmp_path / "alone/tables.md").read_text()
