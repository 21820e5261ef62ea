"""The `compare` command, on finished runs, mask directories and checkpoints."""

import base64
import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.helpers import toy
from tests.helpers.fake_datasets import make_box_labels, read_table, write_davis, write_masks
from tests.helpers.processes import ROOT
from vos_jax import load_weights
from vos_jax.cli import main
from vos_jax.comparison import charts

pytestmark = pytest.mark.usefixtures("toy_network")

LABELS_BY_SEQUENCE = {
    "a": make_box_labels(6, {1: 0, 2: 0}),
    "<script>": make_box_labels(5, {1: 0}),
    "=1+1": make_box_labels(5, {1: 0}),
}
DATASET_FLAGS = ("--dataset=davis17", "--root=data", "--split=val")


@pytest.fixture
def base_directory(tmp_path, monkeypatch):
    """The masks `perfect` and `flawed`, scored into `runs/`. `flawed` has one empty frame."""
    monkeypatch.chdir(tmp_path)
    write_davis(tmp_path / "data", LABELS_BY_SEQUENCE)
    for method in ("perfect", "flawed"):
        for name, labels in LABELS_BY_SEQUENCE.items():
            write_masks(tmp_path / method / name, labels)
    write_masks(tmp_path / "flawed/=1+1", 0 * LABELS_BY_SEQUENCE["=1+1"], only=[2])
    for method in ("perfect", "flawed"):
        assert (
            main(["score", *DATASET_FLAGS, f"--results={method}", f"--output=runs/{method}"]) == 0
        )
    return tmp_path


def run_compare(*arguments):
    return main(["compare", "--output=report.html", *arguments])


def test_compare_scores_a_mask_directory_without_importing_jax(base_directory):
    code = (
        "import sys; from vos_jax.cli import main; assert not main() and 'jax' not in sys.modules"
    )
    evaluation = {
        "config": {"network.name": "sam2"},
        "weights_sha256": "",
        "devices": [],
        "versions": {},
    }
    edit_json(base_directory / "runs/perfect/run.json", lambda record: record.update(evaluation))
    arguments = [
        "compare",
        base_directory / "runs/perfect",
        base_directory / "flawed",
        f"--output={base_directory}/report.html",
    ]
    stdout = subprocess.check_output(
        [sys.executable, "-c", code, *arguments, "--export", base_directory / "t.csv"],
        cwd=ROOT,
        text=True,
    )
    assert re.search(r"flawed +91.7 +91.7 +91.7 +-8.3 \[-33.3, \+0.0\]", stdout)
    perfect, flawed = read_table(base_directory / "t.csv")
    assert (perfect["J&F"], perfect["J&F difference"]) == ("100.0000", "")
    assert (flawed["J&F difference"], flawed["J&F difference low"]) == ("-8.3333", "-33.3333")

    page = (base_directory / "report.html").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert re.findall(r"<span>(.*) <small>object 1, frame (\d+)", page) == [("=1+1", "00002")]
    ground_truth_image, perfect_image, flawed_image = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(jpeg))))
        for jpeg in re.findall(r"image/jpeg;base64,([^\"]*)", page)
    )
    np.testing.assert_array_equal(ground_truth_image, perfect_image)
    # The overlay of object 1 is red.
    assert ground_truth_image[..., 0].mean() > flawed_image[..., 0].mean() + 10


def test_names_are_escaped_in_every_format(base_directory, capsys):
    names = ["--names", "@a_b|<i>\x1b[2J", "50% & $x$\n\\input{y}"]
    exports = ["--export", "t.csv", "t.md", "t.tex"]
    assert run_compare("runs/perfect", "runs/flawed", *names, *exports) == 0
    assert "\x1b" not in capsys.readouterr().out
    page = (base_directory / "report.html").read_text()
    assert page.count("<script>") == 1 and "<th>&lt;script&gt;</th>" in page and "<i>" not in page
    objects = read_table(base_directory / "t-objects.csv")
    assert [row["Sequence"] for row in objects] == ["a", "a", "<script>", "'=1+1"]
    assert r"'@a_b|<i>\x1b[2J J&F" in objects[0]
    assert r"@a\_b\|&lt;i&gt;\\x1b\[2J" in (base_directory / "t.md").read_text()
    assert "| &lt;script&gt; |" in (base_directory / "t-objects.md").read_text()
    escaped = r"50\% \& \$x\$\textbackslash{}n\textbackslash{}input\{y\}"
    assert escaped in (base_directory / "t.tex").read_text()
    assert r"\textless{}script\textgreater{} &" in (base_directory / "t-objects.tex").read_text()


def test_compare_replaces_only_its_unedited_outputs(base_directory, capsys, monkeypatch):
    monkeypatch.setattr(charts, "_encode_svg", lambda axes: b"")
    arguments = "runs/perfect", "--frames=0", "--export=t.tex"
    assert run_compare(*arguments) == run_compare("runs/flawed", *arguments) == 0
    for name in ("t-objects.tex", "report.html"):
        (base_directory / name).write_text("edited")
        assert run_compare(*arguments) == 1
        assert f"{name} was not written by this comparison" in capsys.readouterr().err
        assert (base_directory / name).read_text() == "edited"
        assert run_compare(*arguments, "--overwrite") == 0


def test_compare_omits_images_if_dataset_root_is_missing(base_directory, capsys):
    (base_directory / "data").rename(base_directory / "moved")
    assert run_compare("runs/perfect", "runs/flawed") == 0
    assert "No frames are shown" in capsys.readouterr().out


def test_root_flag_overrides_missing_dataset_root(base_directory):
    (base_directory / "data").rename(base_directory / "moved")
    assert run_compare("runs/perfect", "runs/flawed", "--root=moved") == 0
    assert "image/jpeg" in (base_directory / "report.html").read_text()


def edit_json(path, modify_record):
    record = json.loads(path.read_text())
    modify_record(record)
    path.write_text(json.dumps(record))


def test_bad_input_prints_one_error_line_and_writes_nothing(base_directory, capsys):
    changes = {
        "unfinished": ("run.json", lambda record: record.pop("scores")),
        "corrupt": ("run.json", lambda record: record.pop("masks")),
        "newer": ("run.json", lambda record: record.update(version=2)),
        "mose": ("run.json", lambda record: record["dataset"].update(name="mose")),
        "mirror": (
            "run.json",
            lambda record: record["dataset"].update(root=str(base_directory / "mirror")),
        ),
        "fewer": ("scores.json", lambda record: record["objects"].pop(0)),
        "other": ("scores.json", lambda r: r.update(objects=[r["objects"][0] | {"sequence": "z"}])),
    }
    for name, (file_name, modify_record) in changes.items():
        edit_json(
            shutil.copytree(base_directory / "runs/flawed", base_directory / name) / file_name,
            modify_record,
        )
    write_davis(
        base_directory / "mirror",
        {name: labels[..., ::-1] for name, labels in LABELS_BY_SEQUENCE.items()},
    )
    (base_directory / "flawed/a/00003.png").unlink()
    for arguments, message in {
        "unfinished": "has no scores",
        "corrupt": "holds a corrupt run",
        "newer": "version is 2",
        "mose": "different data sets",
        "mirror": "has different ground truth",
        "fewer": "different objects or frames",
        "other": "no sequence in common",
        "flawed": "the results lack",
        "data": "has no mask directory",
        "typo": "typo is not a run",
        "runs/../runs/perfect": "given twice",
        "--names x y": "one name for each",
        "--sequences z": "no scores for the sequence 'z'",
        "--export t.xlsx": "--export takes",
        "--output t.txt": "must be an .html",
        "--output runs/perfect/run.json/t.html": "cannot write",
        "--output gs://bucket/t.html": "--output must be a local path",
        "--export gs://bucket/t.csv": "--export must be a local path",
        "--config.bank.budget=9": "applies to weights",
    }.items():
        assert run_compare("runs/perfect", *arguments.split()) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert run_compare("perfect") == 1
    assert "give --dataset" in capsys.readouterr().err
    assert not (base_directory / "report.html").exists() and not (base_directory / "gs:").exists()


def test_compare_evaluates_checkpoints_and_groups_them_by_seed(base_directory, capsys):
    settings = {"clips": 8, "checkpoint_every": 1, "validation.dataset": "", "batch": 4}
    assert main(toy.make_train_arguments(base_directory / "seed0", settings)) == 0
    shutil.copytree(base_directory / "seed0", base_directory / "seed1")
    edit_json(
        base_directory / "seed1/config.json",
        lambda record: record["settings"].update(seed=1, workers=9),
    )
    unfinished_checkpoint = base_directory / "seed0/checkpoints/3.orbax-checkpoint-tmp"
    unfinished_checkpoint.mkdir()

    flags = *DATASET_FLAGS, "--sequences", "a", "--config.bank.budget=200"
    assert (
        run_compare("seed0", "seed1/checkpoints/2", *flags, "--all-checkpoints", "--export=t.csv")
        == 0
    )
    rows = [(row["Run"], row["Seeds"]) for row in read_table(base_directory / "t.csv")]
    assert rows == [("seed0@1", "1"), ("seed*@2", "2")]
    assert "Bank size over time" in (base_directory / "report.html").read_text()
    assert unfinished_checkpoint.exists()
    first, last, _ = (
        json.loads(p.read_text()) for p in sorted(base_directory.glob("*-runs/*/run.json"))
    )
    assert first["weights_sha256"] != last["weights_sha256"] == load_weights("seed0").digest()
    assert last["config"]["bank.budget"] == 200

    assert main(["evaluate", *flags, "--weights=seed1", "--output=last"]) == 0
    capsys.readouterr()
    assert run_compare("last", "seed0/weights.safetensors", "--frames=0", flags[-1]) == 0
    assert re.search(r"last, weights.safetensors +2 ", capsys.readouterr().out)

    # A work directory stands for its best weights, and an older run has no compile time.
    shutil.copy("seed0/weights.safetensors", "seed0/best.safetensors")
    edit_json(base_directory / "last/tracking/a.json", lambda log: log.pop("compile_seconds"))
    edit_json(base_directory / "last/tracking/a.json", lambda log: log.pop("masks_sha256"))
    exports = "--export", "u.csv", "u.md", "u.tex"
    assert run_compare("last", "seed0", "--frames=0", flags[-1], *exports) == 0
    assert "last and seed0@best have identical masks" in capsys.readouterr().out
    old, best = read_table(base_directory / "u.csv")
    assert old["Frames/s"] == "" and float(best["Frames/s"]) > 0
    for name in ("u.md", "u.tex"):
        assert re.search(
            r"(?s)Bank size.*training\.step\W+2\W+best", (base_directory / name).read_text()
        )


def test_scores_with_legacy_rgb_numbering_must_be_rescored(base_directory, capsys):
    path = base_directory / "runs/flawed/scores.json"
    scores = json.loads(path.read_text())
    del scores["has_palette_ids"]
    path.write_text(json.dumps(scores))
    assert run_compare("runs/perfect", "runs/flawed") == 0  # palette files keep their ids
    for file in base_directory.glob("data/Annotations/480p/a/*.png"):
        Image.open(file).convert("RGB").save(file)
    assert run_compare("runs/perfect", "runs/flawed") == 1
    assert "ground truth of 'a' differently; rescore it" in capsys.readouterr().err
    assert main(["score", *DATASET_FLAGS, "--results=flawed", "--output=runs/flawed"]) == 0
    assert run_compare("runs/perfect", "runs/flawed") == 0
