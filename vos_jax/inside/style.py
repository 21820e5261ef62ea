"""The colors and the figure class of all figures."""

import io

from matplotlib.figure import Figure

BLUE, DARK_BLUE, LIGHT_BLUE = "#3d8fd1", "#0b2f6b", "#a9cdeb"
RED, ORANGE = "#d9362b", "#e69f00"


class NotebookFigure(Figure):
    """A figure that a notebook displays without pyplot, so no global state is modified."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def create_figure(width: float, height: float, title: str) -> Figure:
    """Returns an empty figure.

    Args:
      width: in inches.
      height: in inches.
      title: drawn above all axes.
    """
    figure = NotebookFigure((width, height), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    return figure
