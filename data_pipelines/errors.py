"""The exception for invalid user input, and helpers for its messages."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """An invalid file, array or setting. The message is one line that names the cause."""


@contextlib.contextmanager
def prefix_errors(subject: str) -> Iterator[None]:
    """Prepends "`subject`: " to the message of any `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error


def format_size(shape: tuple[int, ...]) -> str:
    """Formats the array shape [H, W, ...] as "WxH"."""
    return f"{shape[1]}x{shape[0]}"
