"""The command line. Each command is a module with `add_arguments(parser)` and `run(args)`.

A command imports what it needs inside `run`, so that `--help` does not import JAX.
"""

import argparse
import importlib
import sys
import threading
from collections.abc import Sequence

from data_pipelines.errors import InputError
from vos_jax.cli.config import split_overrides
from vos_jax.cli.options import add_import_argument
from vos_jax.cli.user_modules import import_file
from vos_jax.runtime import distributed
from vos_jax.runtime.process_exit import exit_immediately

COMMANDS = (
    *("demo", "segment", "export", "score", "evaluate", "compare"),
    *("prepare", "train", "preview", "convert", "check"),
)


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of all commands. Parsing sets `args.run` to the command's function."""
    parser = argparse.ArgumentParser(
        prog="vos-jax", description="Semi-supervised video object segmentation in JAX."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"vos_jax.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            name, help=summary, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        add_import_argument(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's, and returns its exit status.

    If the process's own command fails while the step is compiling, this exits the process, because
    Python would wait for that thread. A daemon thread could crash in XLA during finalization.
    """
    exit_status = _run_command(sys.argv[1:] if argv is None else argv)
    is_compiling = any(thread.name == "compile_step" for thread in threading.enumerate())
    if exit_status and argv is None and is_compiling:
        exit_immediately(exit_status)
    return exit_status


def _run_command(argv: Sequence[str]) -> int:
    try:
        arguments, overrides = split_overrides(argv)
        args = build_parser().parse_args(arguments)
        if overrides and "config" not in args:
            raise InputError(f"this command has no settings: --config.{next(iter(overrides))}")
        args.overrides = overrides
        for path in args.imports:
            import_file(path)
        with distributed.abort_on_local_failure():
            return args.run(args) or 0
    except (InputError, OSError, ImportError) as error:
        # A single write, so that hosts that share a log do not interleave their lines.
        sys.stderr.write(f"error: {' '.join(str(error).splitlines())}\n")
        return 1
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):  # XLA has no exception type for it
            raise
        print("error: out of memory; lower bank.budget, the size or the batch", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
