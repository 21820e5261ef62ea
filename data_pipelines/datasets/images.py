"""Readers of the static image data sets. Each image is a sequence of one frame."""

from collections.abc import Callable, Iterable
from pathlib import Path

from data_pipelines.datasets.labels import read_saliency_levels, read_salient_mask
from data_pipelines.datasets.layout import find, index_images_by_stem, read_lines
from data_pipelines.datasets.sequence import Sequence
from data_pipelines.images import get_natural_sort_key, list_images
from data_pipelines.masks import Mask, read_mask


def read_ecssd(root: Path, split: str) -> list[Sequence]:
    return _pair_directories(
        find(root, "images"), find(root, "ground_truth_mask"), read_salient_mask
    )


def read_msra10k(root: Path, split: str) -> list[Sequence]:
    directory = find(root, "MSRA10K_Imgs_GT/Imgs", "Imgs")  # holds both images and masks
    names = dict.fromkeys(path.stem for path in list_images(directory))
    return _pair_names(names, directory, directory, read_salient_mask)


def read_pascal_s(root: Path, split: str) -> list[Sequence]:
    images, masks = find(root, "datasets/imgs/pascal"), find(root, "datasets/masks/pascal")
    return _pair_directories(images, masks, read_saliency_levels)


def read_pascal_voc(root: Path, split: str) -> list[Sequence]:
    listing = "trainval" if split == "all" else split
    names = read_lines(find(root, f"ImageSets/Segmentation/{listing}.txt"))
    images, masks = find(root, "JPEGImages"), find(root, "SegmentationObject")
    return _pair_names(names, images, masks, read_mask)


def read_custom_images(root: Path, split: str) -> list[Sequence]:
    """Reads a user's `images/` and `masks/`: in `root` for the split "all", else in `<split>/`."""
    directory = root if split == "all" else find(root, split)
    return _pair_directories(find(directory, "images"), find(directory, "masks"), read_mask)


def _pair_names(
    names: Iterable[str], images: Path, masks: Path, decode_mask: Callable[[bytes, str], Mask]
) -> list[Sequence]:
    return [
        _create_sequence(name, images / f"{name}.jpg", masks / f"{name}.png", decode_mask)
        for name in names
    ]


def _pair_directories(
    images: Path, masks: Path, decode_mask: Callable[[bytes, str], Mask]
) -> list[Sequence]:
    """Pairs files by stem. A missing image or mask is listed, to be reported as missing."""
    image_paths, mask_paths = index_images_by_stem(images), index_images_by_stem(masks)
    return [
        _create_sequence(
            name,
            image_paths.get(name) or images / f"{name}.jpg",
            mask_paths.get(name) or masks / f"{name}.png",
            decode_mask,
        )
        for name in sorted({*image_paths, *mask_paths}, key=get_natural_sort_key)
    ]


def _create_sequence(
    name: str, image: Path, mask: Path, decode_mask: Callable[[bytes, str], Mask]
) -> Sequence:
    return Sequence(name, (name,), (image,), {0: mask}, decode_mask=decode_mask)
