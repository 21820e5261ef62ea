"""Runs the command line from a notebook cell."""

from vos_jax import cli


def run(command: str, *arguments: object) -> None:
    """Runs `vos-jax COMMAND ARGUMENTS...` in this process, and raises RuntimeError if it fails.

    `!vos-jax` would not stop the following cells after a failure, and its subprocess could not
    use a GPU or a TPU that the kernel holds.
    """
    if exit_code := cli.main([command, *map(str, arguments)]):
        raise RuntimeError(f"vos-jax {command} exited with code {exit_code}; see its message above")
