"""Draw a training config's first clips as a contact sheet.

Each row is a clip, after augmentation, with its labels. Its first frame fills the bank.
"""

import argparse
import contextlib
from pathlib import Path

from data_pipelines.errors import InputError
from vos_jax.cli.config import read_settings
from vos_jax.cli.options import add_config_argument
from vos_jax.settings import check_setting

_SIGNATURE = "vos-jax preview"  # the PNG's "Software" field: marks a file that may be replaced


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser, required=True)
    parser.add_argument("--output", required=True, metavar="FILE.png")
    parser.add_argument(
        "--clips", type=int, default=8, help="the number of clips (default: %(default)s)"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace a file that preview did not write"
    )


def run(args: argparse.Namespace) -> None:
    from PIL import Image, PngImagePlugin

    from data_pipelines.images import encode_png
    from data_pipelines.sampling.batches import Mixture, iterate_batches
    from data_pipelines.sampling.contact_sheet import draw_contact_sheet
    from data_pipelines.storage.atomic import write_file_atomically
    from data_pipelines.storage.ownership import require_local_path
    from vos_jax.training.run_spec import resolve_run_spec

    path = require_local_path(args.output, "--output")
    check_setting(args.clips > 0, "--clips", args.clips, "positive")
    check_setting(path.suffix.lower() == ".png", "--output", str(path), "a .png file")
    if path.exists() and not args.overwrite and not _has_signature(path):
        raise InputError(
            f"{path} was not written by preview: choose another name, or pass --overwrite"
        )
    spec = resolve_run_spec(read_settings(args))
    stream = Mixture.open(spec.sources).create_clip_stream(spec.config.clip, spec.config.seed)
    with contextlib.closing(iterate_batches(stream, args.clips)) as batches:
        clips, names = next(batches)
    sheet = draw_contact_sheet(clips.frames, clips.labels, names)
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Software", _SIGNATURE)
    write_file_atomically(path, encode_png(Image.fromarray(sheet), pnginfo=png_info))
    print(f"wrote {path}")


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_SIGNATURE}".encode() in file.read(256)
