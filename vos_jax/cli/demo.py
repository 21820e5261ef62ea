"""Segment a short clip that comes with the package.

The clip is from Big Buck Bunny, (c) copyright Blender Foundation | www.bigbuckbunny.org, CC BY 3.0.
"""

import argparse
from pathlib import Path

from vos_jax.cli import segment

DEMO_CLIP_DIRECTORY = Path(__file__).parents[1] / "demo_clip"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    segment.add_output_arguments(parser)
    parser.set_defaults(
        video=DEMO_CLIP_DIRECTORY / "bunny.mp4",
        objects=[("--mask", str(DEMO_CLIP_DIRECTORY / "bunny.png"))],
    )


run = segment.run
