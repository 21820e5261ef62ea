"""Convert the results of segment to a data set, or to a matte for a video editor."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIRECTORY", help="an --output of segment")
    parser.add_argument(
        "--format",
        required=True,
        metavar="F",
        help="coco (a JSON file), cvat (an XML file), mots, yolo or davis (directories), or matte "
        "(a .mov file, or a directory of PNGs)",
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="PATH", help="the file or directory to write"
    )
    parser.add_argument(
        "--object",
        dest="object_ids",
        type=int,
        action="append",
        metavar="ID",
        help="export only this object; may be repeated",
    )
    parser.add_argument(
        "--video", type=Path, help="the video that was segmented, if it has moved or changed since"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the file PATH, or an export in PATH"
    )


def run(args: argparse.Namespace) -> None:
    from vos_jax.export.job import export_results

    export_results(
        args.directory,
        args.format,
        args.output,
        overwrite=args.overwrite,
        video=args.video,
        object_ids=args.object_ids,
    )
    print(f"wrote {args.output}")
