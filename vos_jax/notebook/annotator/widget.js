// The annotator's view. It displays the state from view_state.py, and sends requests to widget.py.
// Text from the kernel is assigned only to `textContent` and `value`, so it is never parsed.

const MIN_DRAG_DISTANCE = 5; // CSS pixels; a shorter drag is a click
const POINT_RADIUS = 0.007; // as a fraction of the frame's longer side
const BUSY_TITLES = { track_objects: "Tracking", export_results: "Exporting" };

const TEMPLATE = `
  <div class="vos-row">
    <span class="vos-row" data-part="objects"></span>
    <button data-command="add_object">New object</button>
  </div>
  <div class="vos-row">
    <label>Name <input data-part="name" size="14"></label>
    <select data-part="polarity" aria-label="Effect of a click">
      <option value="include">Click includes</option>
      <option value="exclude">Click excludes</option>
    </select>
    <button data-command="undo_edit" data-part="undo">Undo</button>
    <button data-command="clear_frame" title="Remove this object's prompt or absence here">Clear frame</button>
    <button data-command="mark_absent" title="Until this object's next click or box">Absent from here</button>
    <button data-command="delete_object">Delete object</button>
  </div>
  <div class="vos-stage" data-part="stage" tabindex="0">
    <img data-part="image" alt="The current frame" draggable="false">
    <svg data-part="canvas" preserveAspectRatio="none"><g data-part="marks"></g><g data-part="drag"></g></svg>
  </div>
  <div class="vos-row">
    <button data-part="previous" aria-label="Previous frame">&lsaquo;</button>
    <span class="vos-timeline">
      <input data-part="slider" type="range" min="0" value="0" aria-label="Frame">
      <span class="vos-coverage" data-part="coverage"></span>
    </span>
    <button data-part="next" aria-label="Next frame">&rsaquo;</button>
    <span data-part="frame"></span>
  </div>
  <div class="vos-row">
    <button data-command="track_objects" class="vos-primary">Track</button>
    <progress data-part="progress" hidden></progress>
    <button data-part="stop" hidden>Stop</button>
    <span data-part="status" role="status">Waiting for the kernel. If it has restarted, run this cell again.</span>
  </div>
  <div class="vos-error" data-part="error" role="alert" hidden></div>
  <div class="vos-row" data-part="review"></div>
  <div class="vos-row">
    <button data-part="export">Export</button>
    <select data-part="format" aria-label="Export format"></select>
    <input data-part="path" class="vos-path" aria-label="Export path">
    <label><input data-part="overwrite" type="checkbox"> Overwrite</label>
  </div>
  <div class="vos-hint">
    Click to include, right-click or Shift-click to exclude, and drag for a box. The arrow keys change the frame.
    <div data-part="saved"></div>
  </div>`;

function createElement(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function createShape(tag, attributes) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  return shape;
}

function createBox([x0, y0, x1, y1], stroke) {
  return createShape("rect", { x: x0, y: y0, width: x1 - x0, height: y1 - y0, stroke });
}

function createPromptMarks({ prompt, color }, radius) {
  const createPoint = ([x, y], isPositive) => {
    const [cx, cy, length] = [x + 0.5, y + 0.5, 0.6 * radius];
    const vertical = isPositive ? `M${cx} ${cy - length}v${2 * length}` : "";
    return [
      createShape("circle", { cx, cy, r: radius, stroke: color, fill: isPositive ? "#fff" : "#000" }),
      createShape("path", { d: `M${cx - length} ${cy}h${2 * length}${vertical}`, stroke: isPositive ? "#000" : "#fff" }),
    ];
  };
  return [
    ...(prompt.box ? [createBox(prompt.box, color)] : []),
    ...prompt.points.flatMap((point) => createPoint(point, true)),
    ...prompt.exclude.flatMap((point) => createPoint(point, false)),
  ];
}

function describeResults({ isUpToDate, editedPositions, position, currentFrameCount }) {
  if (isUpToDate) return "All frames are tracked.";
  if (!editedPositions.length) return "Click an object, or drag a box around it.";
  if (position < currentFrameCount) return "Press Track to update the results.";
  return "This frame is not tracked with the latest prompts. Press Track.";
}

class AnnotatorView {
  state = null;
  queue = []; // of requests that are not sent yet
  activeRequest = null;
  isStopRequested = false;
  isEditingName = false;
  dragStart = null; // the pointerdown event

  constructor(model, root) {
    this.model = model;
    root.classList.add("vos-annotator");
    root.dataset.lmSuppressShortcuts = "true"; // JupyterLab's keyboard shortcuts
    root.innerHTML = TEMPLATE;
    const elements = [...root.querySelectorAll("[data-part]")];
    this.parts = Object.fromEntries(elements.map((element) => [element.dataset.part, element]));
    for (const button of root.querySelectorAll("[data-command]")) {
      button.onclick = () => this.editFrame(button.dataset.command);
    }
    this.bindControls();
    this.bindPointer();
  }

  bindControls() {
    const { name, slider, previous, next, stage, stop, format, path, overwrite } = this.parts;
    name.oninput = () => (this.isEditingName = true);
    name.onchange = name.onblur = () => {
      if (this.isEditingName) this.queueRequest("rename_object", [name.value]);
      this.isEditingName = false;
    };
    slider.oninput = () => this.selectFrame(slider.valueAsNumber);
    previous.onclick = () => this.selectFrame(slider.valueAsNumber - 1);
    next.onclick = () => this.selectFrame(slider.valueAsNumber + 1);
    stage.onkeydown = (event) => {
      const button = { ArrowLeft: previous, ArrowRight: next }[event.key];
      if (button) event.preventDefault();
      button?.click();
    };
    stop.onclick = () => {
      this.isStopRequested = true;
      this.queue = [];
    };
    const exportPaths = this.model.get("export_paths");
    format.append(...Object.keys(exportPaths).map((key) => new Option(key)));
    format.onchange = () => (path.value = exportPaths[format.value]);
    format.onchange();
    this.parts.export.onclick = () =>
      this.queueRequest("export_results", [format.value, path.value, overwrite.checked]);
  }

  bindPointer() {
    const { canvas, drag, polarity } = this.parts;
    canvas.oncontextmenu = (event) => {
      event.preventDefault();
      event.stopPropagation();
    };
    canvas.onpointerdown = (event) => {
      if (!this.state || event.button === 1) return;
      this.dragStart = event;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      const box = this.dragStart && this.getDraggedBox(event);
      drag.replaceChildren(...(box ? [createBox(box, "#fff")] : []));
    };
    canvas.onpointerup = (event) => {
      const start = this.dragStart;
      if (!start) return;
      const box = this.getDraggedBox(event);
      const isNegative = start.button === 2 || start.shiftKey || start.ctrlKey;
      if (box) this.editFrame("set_box", [box]);
      else this.editFrame("add_point", [...this.getPixel(start), !isNegative && polarity.value === "include"]);
      canvas.onpointercancel();
    };
    canvas.onpointercancel = () => {
      this.dragStart = null;
      drag.replaceChildren();
    };
  }

  /** Returns the frame's pixel [x, y] that is nearest to a pointer event. */
  getPixel({ clientX, clientY }) {
    const { left, top, width, height } = this.parts.canvas.getBoundingClientRect();
    const fractions = [(clientX - left) / width, (clientY - top) / height];
    return this.state.size.map((side, axis) => Math.max(0, Math.min(side - 1, Math.floor(fractions[axis] * side))));
  }

  /** Returns the box [x0, y0, x1, y1] from `dragStart` to a pointer event, or null for a click. */
  getDraggedBox(event) {
    const start = this.dragStart;
    const distance = Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY);
    if (start.button !== 0 || distance < MIN_DRAG_DISTANCE) return null;
    const [[x0, y0], [x1, y1]] = [this.getPixel(start), this.getPixel(event)];
    return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1) + 1, Math.max(y0, y1) + 1];
  }

  selectFrame(position) {
    this.parts.slider.value = position; // which clamps it
    if (this.queue.at(-1)?.command === "select_frame") this.queue.pop();
    this.queueRequest("select_frame", [this.parts.slider.valueAsNumber]);
  }

  /** Queues a command for the displayed frame, which a queued request may be about to change. */
  editFrame(command, commandArguments = []) {
    this.queueRequest(command, commandArguments, this.state?.position);
  }

  queueRequest(command, commandArguments = [], position = undefined) {
    this.queue.push({ command, arguments: commandArguments, position });
    if (!this.activeRequest) this.sendNextRequest();
  }

  sendNextRequest() {
    this.activeRequest = this.queue.shift();
    this.isStopRequested = false;
    if (this.activeRequest) this.model.send(this.activeRequest);
  }

  handleReply(reply) {
    const { progress, stop, error, status, slider } = this.parts;
    if (reply.isBusy && !this.activeRequest) return; // another view of the widget is polling
    progress.hidden = !reply.isBusy;
    stop.hidden = !reply.progress;
    error.hidden = !reply.error;
    error.textContent = reply.error ?? "";
    if (reply.isBusy) {
      const [title, count, total] = reply.progress ?? [];
      if (title) Object.assign(progress, { max: total, value: count });
      else progress.removeAttribute("value");
      const fallback = BUSY_TITLES[this.activeRequest.command] ?? "Working";
      status.textContent = title ? `${title}: ${count} of ${total}` : `${fallback}…`;
      this.model.send({ command: this.isStopRequested ? "stop" : "poll" });
      return;
    }
    if (reply.state) this.displayState(reply.state);
    status.textContent = `${reply.isStopped ? "Stopped. " : ""}${this.state ? describeResults(this.state) : ""}`;
    if (reply.error) this.queue = []; // their replies would replace the message
    else if (this.activeRequest?.command === "export_results") {
      status.textContent = `Exported to ${this.activeRequest.arguments[1]}`;
    }
    if (this.state && !this.queue.length) slider.value = this.state.position;
    this.sendNextRequest();
  }

  displayState(state) {
    const { stage, image, canvas, marks, name, undo, slider, frame, saved } = this.parts;
    const [width, height] = state.size;
    const hasNewReviewFrames = JSON.stringify(this.state?.reviewFrames) !== JSON.stringify(state.reviewFrames);
    this.state = state;
    image.src = state.image;
    stage.style.setProperty("--aspect-ratio", width / height);
    canvas.setAttribute("viewBox", `0 0 ${width} ${height}`);
    const radius = POINT_RADIUS * Math.max(width, height);
    marks.replaceChildren(...state.objects.filter((x) => x.prompt).flatMap((x) => createPromptMarks(x, radius)));
    if (!this.isEditingName) name.value = state.objects.find((x) => x.id === state.selectedId).name;
    undo.disabled = !state.canUndo;
    slider.max = state.frameCount - 1;
    frame.textContent = `${state.frameName} (${state.position + 1} of ${state.frameCount})`;
    saved.textContent = state.promptsPath ? `Every edit is saved to ${state.promptsPath}` : "";
    this.displayObjects();
    this.displayTimeline();
    if (hasNewReviewFrames) this.displayReviewFrames();
  }

  /** Reuses the buttons, because one that is replaced during a click would lose that click. */
  displayObjects() {
    const { objects, selectedId } = this.state;
    const container = this.parts.objects;
    while (container.children.length > objects.length) container.lastChild.remove();
    objects.forEach(({ id, name, color, isAbsent }, index) => {
      const button = container.children[index] ?? container.appendChild(createElement("button"));
      button.textContent = `${id}${name && `: ${name}`}${isAbsent ? " (absent)" : ""}`;
      button.className = "vos-object";
      button.ariaPressed = String(id === selectedId);
      button.style.borderLeftColor = color;
      button.onclick = () => this.queueRequest("select_object", [id]);
    });
  }

  displayTimeline() {
    const { frameCount, currentFrameCount, editedPositions } = this.state;
    const getOffset = (position) => `${(100 * position) / Math.max(1, frameCount - 1)}%`;
    const markers = editedPositions.map((position) => {
      const onclick = () => this.selectFrame(position);
      const marker = createElement("button", { title: `Edited frame ${position + 1}`, onclick });
      marker.style.left = getOffset(position);
      return marker;
    });
    this.parts.coverage.style.setProperty("--coverage", getOffset(currentFrameCount));
    this.parts.coverage.replaceChildren(...markers);
  }

  displayReviewFrames() {
    const buttons = this.state.reviewFrames.map(({ position, text }) =>
      createElement("button", { textContent: text, onclick: () => this.selectFrame(position) }),
    );
    this.parts.review.replaceChildren(...(buttons.length ? ["Review:", ...buttons] : []));
  }
}

export default {
  render({ model, el }) {
    const view = new AnnotatorView(model, el.appendChild(createElement("div")));
    const handleReply = (reply) => view.handleReply(reply);
    model.on("msg:custom", handleReply);
    view.queueRequest("get_state");
    return () => model.off("msg:custom", handleReply);
  },
};
