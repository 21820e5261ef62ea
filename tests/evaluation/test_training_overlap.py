from PIL import Image

from data_pipelines.datasets import open_dataset
from tests.evaluation.commands import VIDEOS
from tests.helpers.fake_datasets import write_davis, write_videos
from vos_jax.evaluation.training_overlap import find_training_overlap
from vos_jax.settings import flatten_settings


def test_overlap_needs_the_same_name_and_the_same_frames(tmp_path):
    dataset = open_dataset("davis17", write_davis(tmp_path / "davis", VIDEOS), "val")
    root = write_videos(tmp_path / "mine", VIDEOS | {"b": VIDEOS["b"][:, ::-1]})
    for kind, suffix in (("JPEGImages", "jpg"), ("Annotations", "png")):
        (root / f"{kind}/a/00000.{suffix}").unlink()
    for path in (root / "JPEGImages/a").iterdir():
        Image.open(path).resize((128, 96), Image.Resampling.NEAREST).save(path)
    mine = {"dataset": "folders", "root": str(root)}
    sources = {
        "mine": mine | {"skip": ["c"]},
        "unused": mine | {"weight": 0},
        "moved": {"dataset": "folders", "root": str(tmp_path / "missing")},
        "static": {"dataset": "coco", "root": str(tmp_path / "missing")},
    }
    training = flatten_settings({"sources": sources, "validation": mine | {"sequences": ["c"]}})
    assert find_training_overlap(dataset, training) == {
        "trained_on": ["a", "d"],
        "validated_on": ["c"],
        "unchecked": ["sources.moved"],
    }
