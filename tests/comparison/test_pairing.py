"""Pairing, seed grouping and statistics, on runs that are constructed in memory."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from vos_jax import InputError, Model
from vos_jax.comparison import charts, table_formats, tables
from vos_jax.comparison.estimates import estimate_paired_difference
from vos_jax.comparison.pairing import compare_runs
from vos_jax.comparison.runs import DatasetLocation, Run, TrackingLog, migrate_runs
from vos_jax.evaluation.scoring import ObjectScores


def make_run(name, scores, **attributes):
    """Returns a run with one object for each item of `scores`: `{sequence name: score}`."""
    objects = [ObjectScores(key, 1, ["1"], [value], [value]) for key, value in scores.items()]
    return Run(name, DatasetLocation("davis17", "missing", "val"), Path(), objects, **attributes)


def test_scores_and_speed_cover_only_common_sequences():
    logs = {"a": TrackingLog(1.0, [5] * 10), "b": TrackingLog(99.0, [5] * 10)}
    full_run, partial_run = (
        make_run("whole", {"b": 0.0, "a": 0.8}, logs=logs),
        make_run("part", {"a": 0.7}),
    )
    comparison = compare_runs([full_run, partial_run])
    assert table_formats.format_text_table(tables.build_summary_table(comparison)).splitlines() == [
        "Run     J&F     J     F  Frames/s  Bank size  J&F difference",
        "whole  80.0  80.0  80.0     10.00          5",
        "part   70.0  70.0  70.0                                -10.0",
    ]
    assert "whole: excluded 1 of its 2 sequences" in comparison.notes[0]


def test_objects_are_paired_by_name_not_by_order():
    runs = [make_run("x", {"a": 0.2, "b": 0.9}), make_run("y", {"b": 1.0, "a": 0.3})]
    assert compare_runs(runs).differences[1].interval == pytest.approx((10, 10))


def test_runs_are_grouped_only_if_they_differ_in_seed_or_have_one_name():
    def make_seeded_run(name, score, seed, rate=1e-5):
        settings = {"training.seed": seed, "training.rate": rate, "flip": False}
        return make_run(name, {"a": score}, settings=settings)

    runs = [
        make_seeded_run("ft-0", 0.5, 0),
        make_seeded_run("fast", 0.9, 1, 1e-4),
        make_seeded_run("ft-1", 0.7, 1),
    ]
    runs += [
        make_seeded_run("repeat", 0.5, 0),
        make_run("stm", {"a": 0.2}),
        make_run("stm", {"a": 0.4}),
    ]
    comparison = compare_runs(runs)
    assert {row.name: str(row.summary["J&F-Mean"]) for row in comparison.rows} == {
        "ft-*": "60.0 ± 14.1",
        "fast": "90.0",
        "repeat": "50.0",
        "stm": "30.0 ± 14.1",
    }
    assert tables.build_settings_table(comparison).rows == [
        ["training.seed", "0, 1", "1", "0", None],
        ["training.rate", "1e-05", "0.0001", "1e-05", None],
    ]


@pytest.mark.parametrize("names", [("x", "x"), ("x0", "x1")])
@pytest.mark.parametrize(("recent", "code"), [(2, "a"), (6, "b")])
def test_runs_with_other_settings_or_code_are_never_seeds(names, recent, code):
    runs = [
        make_run(
            names[seed],
            {"a": 0.5 + seed / 4},
            settings={"training.seed": seed, "bank.recent": (6, recent)[seed]},
            environment={"code": ("a", code)[seed]},
        )
        for seed in (0, 1)
    ]
    comparison = compare_runs(runs)
    assert len({row.name for row in comparison.rows}) == 2
    has_note = any("x and x (2) are not seeds" in note for note in comparison.notes)
    assert has_note == (names[0] == names[1])


def test_setting_that_an_earlier_release_lacked_does_not_differ():
    settings = Model.from_settings({"network.name": "paper"}).settings()
    old_settings = {name: value for name, value in settings.items() if name != "network.remat"}
    runs = [
        make_run(version, {"a": 0.5}, settings=stored, environment={"versions.vos-jax": version})
        for version, stored in {"1": old_settings, "2": settings}.items()
    ]
    table = tables.build_settings_table(compare_runs(migrate_runs(runs)))
    assert table.rows == [["versions.vos-jax", "1", "2"]]


def test_masks_are_identical_only_if_their_digests_are():
    runs = [
        make_run(name, {"a": 0.5}, logs={"a": TrackingLog(1.0, [5], None, digest)})
        for name, digest in {"x": "1", "y": "2", "z": "1"}.items()
    ]
    assert compare_runs(runs).notes[0] == "x and z have identical masks."


def test_only_scored_sequences_count_as_trained_on():
    overlap = {"trained_on": ["a", "b"], "validated_on": ["b"], "unchecked": []}
    run = make_run("x", {"a": 0.5, "b": 0.5}, training_overlap=overlap)
    comparison = compare_runs([run], ["a"])
    assert comparison.notes == ["x: its weights were trained on 1 of the scored sequences (a)."]
    assert tables.build_summary_table(comparison).rows[0][:2] == ["x", 1]


def test_difference_is_that_of_the_headline_metric():
    def make_grouped_run(name, unseen_score):
        objects = [
            ObjectScores(str(index), 1, ["1"], [score], [score], index > 0, scorer="ytvos")
            for index, score in enumerate([unseen_score, 0.5, 0.5, 0.5])
        ]
        return dataclasses.replace(make_run(name, {}), objects=objects)

    runs = [make_grouped_run("x", 0.5), make_grouped_run("y", 0.9)]
    header, (_, row) = tables.build_summary_table(compare_runs(runs))
    assert (header[1], header[-1]) == ("G", "G difference")
    assert (row[1].value, row[2].value, row[-1].value) == pytest.approx((70, 60, 20))
    with pytest.raises(InputError, match=r"different rules.*rescore old"):
        compare_runs([runs[0], make_run("old", dict.fromkeys("0123", 0.5))])


def test_bootstrap_resamples_sequences_not_objects():
    differences = np.random.default_rng(0).normal(2, 5, 200)
    estimate = estimate_paired_difference(np.repeat(differences, 4), np.repeat(np.arange(200), 4))
    half_width = 1.96 * differences.std() / 200**0.5  # resampling objects would halve it
    expected = differences.mean() - half_width, differences.mean() + half_width
    assert estimate.interval == pytest.approx(expected, abs=0.05 * half_width)


def test_resample_curve_averages_over_each_interval():
    np.testing.assert_allclose(charts.resample_curve(np.array([1, 1, 0, 1, 1, 1]), 3), [1, 0.5, 1])
    np.testing.assert_allclose(charts.resample_curve(np.array([4, 2]), 4), [4, 4, 2, 2])
