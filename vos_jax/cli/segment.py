"""Track objects through a video, from their masks or from boxes and points.

Writes a palette PNG per frame to DIR/masks, DIR/tracks.csv and DIR/overlay.mp4. The same command
resumes an interrupted run. After a mask or a prompt changes, it recomputes from that frame on.
"""

import argparse
import functools
import re
import threading
from pathlib import Path

from data_pipelines.errors import InputError
from vos_jax.cli import options
from vos_jax.cli.config import add_print_config_argument, print_settings, read_settings
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.runtime.garbage_collection import pause_garbage_collection

_MASK_OPTIONS = (
    (
        "--mask",
        "MASK",
        "the first frame's mask; a directory of masks named after their frames (late objects and "
        "corrections), or of one such directory per object; or a COCO or LabelMe JSON file. May be "
        "repeated",
    ),
    (
        "--mask-frame",
        "FRAME",
        "the name or number of the frame that a mask file, or the boxes and points, are for; a "
        "video file's frames count from 0. If repeated, put each after its options",
    ),
)
_PROMPT_OPTIONS = (
    ("--box", "[ID:]X0,Y0,X1,Y1", "a box around an object; each further box is the next object"),
    ("--point", "[ID:]X,Y", "a pixel on the object; may be repeated"),
    ("--exclude", "[ID:]X,Y", "a pixel that is not on the object; may be repeated"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Before Python 3.14, argparse takes the value of `--box -1.1,0,9,9` for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    parser.add_argument(
        "video",
        type=Path,
        nargs="?",
        metavar="VIDEO",
        help="a video file, or a directory of frames",
    )
    prompt_group = parser.add_argument_group(
        "boxes and points, instead of --mask",
        "In pixels from the frame's top left corner. Each applies to the same object as the option "
        "before it, initially object 1, unless ID: selects another.",
    )
    for group, group_options in ((parser, _MASK_OPTIONS), (prompt_group, _PROMPT_OPTIONS)):
        for flag, metavar, help_text in group_options:
            group.add_argument(
                flag,
                dest="objects",  # one list, because the order determines each object and frame
                action="append",
                type=functools.partial(_pair_with_flag, flag),
                metavar=metavar,
                help=help_text,
            )
    parser.add_argument(
        "--prompts",
        type=Path,
        action="append",  # so that `run` can reject a second file
        metavar="FILE.json",
        help="boxes, points, absences, removals and names for any objects on any frames; "
        "combines with --mask",
    )
    parser.add_argument(
        "--frames",
        metavar="FIRST:LAST:STEP",
        help="track only every STEP-th frame from FIRST through LAST; each may be omitted, as in "
        "100:200 or ::5",
    )
    parser.add_argument(
        "--mask-format",
        metavar="{ids,colors,binary}",
        help="for ambiguous masks: the palette index or gray level is the id, each color is "
        "an object, or all foreground is one object",
    )
    parser.add_argument(
        "--mask-background",
        metavar="COLOR",
        help="the background of ambiguous masks: a color name, #RRGGBB, R,G,B or a gray level",
    )
    parser.add_argument(
        "--backward",
        action="store_true",
        help="also track each object from its first mask back to the first frame",
    )
    parser.add_argument(
        "--absent",
        nargs=3,
        action="append",
        metavar=("ID", "FIRST", "LAST"),
        help="declare that an object is not in these frames; may be repeated",
    )
    parser.add_argument(
        "--remove",
        nargs=2,
        action="append",
        metavar=("ID", "FRAME"),
        help="stop tracking an object at this frame; may be repeated",
    )
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `demo` shares, and the defaults of those that it lacks."""
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="the local directory for the results (required)"
    )
    parser.add_argument(
        "--soft", action="store_true", help="also write probabilities to DIR/soft/<id>/<frame>.png"
    )
    parser.add_argument(
        "--per-object",
        action="store_true",
        help="also write binary masks, which may overlap, to DIR/object_masks/<id>/<frame>.png",
    )
    parser.add_argument("--no-overlay", action="store_true", help="do not write DIR/overlay.mp4")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the results of any segment command in DIR, when this run has finished",
    )
    options.add_weights_argument(parser)
    options.add_config_argument(parser)
    add_print_config_argument(parser)
    parser.set_defaults(objects=[], backward=False, absent=[], remove=[], prompts=None, frames=None)
    parser.set_defaults(mask_format=None, mask_background=None, exit_with_usage=parser.error)


def run(args: argparse.Namespace) -> None:
    if args.print_config:
        from vos_jax.weights.loading import load_model

        print_settings(load_model(args.weights, read_settings(args)).settings())
        return
    # Checked here and not by argparse, because `--print-config` requires neither.
    required_values = {"VIDEO": args.video, "--output": args.output}
    if missing := [name for name, value in required_values.items() if value is None]:
        args.exit_with_usage(f"the following arguments are required: {', '.join(missing)}")

    with pause_garbage_collection():
        from tqdm import tqdm

        from vos_jax.segmentation.directory import MASKS, OVERLAY, TRACKS
        from vos_jax.segmentation.job import segment_video
        from vos_jax.segmentation.job_inputs import Job
        from vos_jax.segmentation.object_options import assign_frame_names
        from vos_jax.segmentation.summary import format_count

    prompts_path, *extra_paths = args.prompts or [None]
    if extra_paths:
        raise InputError('--prompts takes one file: merge the files\' "objects" lists')
    enable_compile_cache()
    # The default lock is a named semaphore, which would leak if `cli.main` exits early.
    tqdm.set_lock(threading.RLock())
    mask_options = {"mask_format": args.mask_format, "background": args.mask_background}
    job = Job(
        video=args.video,
        objects=assign_frame_names(args.objects),
        mask_options={name: value for name, value in mask_options.items() if value is not None},
        backward=args.backward,
        soft=args.soft,
        overlay=not args.no_overlay,
        weights=args.weights,
        settings=read_settings(args),
        absent=args.absent,
        remove=args.remove,
        prompts=prompts_path,
        frames=args.frames,
        per_object=args.per_object,
    )
    result = segment_video(job, args.output, args.overwrite)
    masks = f"the masks of {format_count(result.frame_count, 'frame')}"
    if result.is_already_done:
        print(f"already done: {args.output / MASKS} has {masks}; --overwrite recomputes them")
    else:
        overlay = f" and {OVERLAY}" if job.overlay else ""
        print(f"wrote {masks} to {args.output / MASKS}, with {TRACKS}{overlay} beside it")
        print("frames to review:" if result.review_frames else "frames to review: none")
        for frame_name, reason in result.review_frames:
            print(f"  {frame_name}  {reason}")


def _pair_with_flag(flag: str, value: str) -> tuple[str, str]:
    return flag, value
