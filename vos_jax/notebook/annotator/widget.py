"""`Annotator`: connects the view in widget.js to an `AnnotationSession`.

The view sends one request at a time. A worker thread runs it, while the view polls for progress.
Every message from the kernel is thus a reply, and a request to stop arrives during tracking.
"""

import contextvars
import threading
import traceback
from concurrent import futures
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from data_pipelines.errors import InputError
from vos_jax.export.job import FORMATS
from vos_jax.notebook.annotator.session import AnnotationSession
from vos_jax.notebook.annotator.view_state import describe_session
from vos_jax.types import PathLike

type Message = dict[str, Any]

_POLL_TIMEOUT_SECONDS = 0.25
_EXPORT_SUFFIXES = {"coco": ".json", "cvat": ".xml", "matte": ".mov"}
# The methods of `AnnotationSession` that the view calls.
_COMMANDS = (
    *("select_frame", "select_object", "add_object", "delete_object", "rename_object"),
    *("add_point", "set_box", "clear_frame", "mark_absent", "undo_edit"),
    *("track_objects", "export_results"),
)


class _StopRequestedError(Exception):
    """Interrupts the worker thread between two frames."""


class Annotator(anywidget.AnyWidget):
    """Labels a video in Jupyter or Colab: click, track, correct and export.

    Attributes:
      session: the state, and a method for each control.
      export_paths: by format name, the path that the view proposes.
    """

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    export_paths = traitlets.Dict().tag(sync=True)

    def __init__(self, video: PathLike, output_directory: PathLike, **options: Any):
        """Opens a session with these arguments, which `AnnotationSession` documents."""
        self.session = AnnotationSession(video, output_directory, **options)
        self.session.report_progress = self._record_progress
        self._executor = futures.ThreadPoolExecutor(1)
        self._reply: futures.Future[Message] | None = None  # to the latest request
        self._progress: tuple[str, int, int] | None = None
        self._stop_event = threading.Event()
        directory = Path(output_directory, "exports")
        paths = {x: str(directory / f"{x}{_EXPORT_SUFFIXES.get(x, '')}") for x in FORMATS}
        super().__init__(export_paths=paths)
        self.on_msg(self._handle_request)

    def _handle_request(self, _widget: object, request: Message, _buffers: object) -> None:
        if request["command"] == "stop":
            self._stop_event.set()
        elif request["command"] != "poll":
            # The context directs the worker's output to the log, and not to the latest cell.
            context = contextvars.copy_context()
            self._reply = self._executor.submit(context.run, self._run_request, request)
        if self._reply and futures.wait([self._reply], _POLL_TIMEOUT_SECONDS).done:
            self.send(self._reply.result())
        else:
            self.send({"isBusy": True, "progress": self._progress})

    def _run_request(self, request: Message) -> Message:
        """Runs a command on the frame that the view displayed, and returns the reply."""
        self._stop_event.clear()
        reply: Message = {}
        try:
            try:
                if "position" in request:
                    self.session.select_frame(request["position"])
                if request["command"] in _COMMANDS:
                    getattr(self.session, request["command"])(*request["arguments"])
            finally:
                self._progress = None
                reply["state"] = describe_session(self.session)
        except _StopRequestedError:
            reply["isStopped"] = True
        except (InputError, OSError) as error:
            reply["error"] = str(error)
        except Exception as error:  # without a reply, the view would wait forever
            traceback.print_exc()
            reply["error"] = f"{type(error).__name__}: {error}"
        return reply

    def _record_progress(self, title: str, count: int, total: int) -> None:
        self._progress = title, count, total
        if self._stop_event.is_set():
            raise _StopRequestedError
