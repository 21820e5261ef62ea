"""Comparisons on ground truth that is read with `--mask-background`."""

import numpy as np
from PIL import Image

from tests.evaluation.test_results import ENCODERS, FOREGROUND, score_images, write_images
from vos_jax.cli import main

GROUND_TRUTH = [Image.fromarray(np.uint8([(0, 0, 255), (0, 0, 0)])[x]) for x in FOREGROUND]
RESULTS = list(map(ENCODERS["binary"], FOREGROUND))


def test_mask_directory_is_scored_with_the_options_of_the_first_run(tmp_path, capsys):
    assert score_images(tmp_path, GROUND_TRUTH, RESULTS, "--mask-background=blue")
    write_images(tmp_path / "copy/a", RESULTS)
    assert (
        main(["compare", f"{tmp_path}/out", f"{tmp_path}/copy", f"--output={tmp_path}/r.html"]) == 0
    )
    assert "out and copy have identical masks" in capsys.readouterr().out


def test_runs_that_read_the_ground_truth_differently_are_refused(tmp_path, capsys):
    assert score_images(tmp_path, GROUND_TRUTH, RESULTS, "--mask-background=blue")
    (tmp_path / "out").rename(tmp_path / "blue")
    assert score_images(tmp_path, GROUND_TRUTH, RESULTS, "--mask-background=black")
    assert (
        main(["compare", f"{tmp_path}/out", f"{tmp_path}/blue", f"--output={tmp_path}/r.html"]) == 1
    )
    assert "different ground truth" in capsys.readouterr().err
