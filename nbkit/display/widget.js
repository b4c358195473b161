// The page's half of a live view; widget.py is the kernel's half, and lists the state that they share.
//
// The kernel draws everything as HTML. This module puts that HTML in the page, sends back clicks and drags,
// and, in JupyterLab, copies what it shows into the notebook, so that a save keeps it.

const CONTROL = "[data-nbkit-action]";
const SMALLEST_DRAG_PX = 8;

/** Return the view's parts from top to bottom. Each has a `name`, `html`, `is_control` and `widget`. */
function partsOf(model) {
  return model.get("order").map((name) => ({ name, ...model.get(name) }));
}

/** Call `callback` once the kernel has restarted or ended, after which the view cannot change. */
function whenKernelIsGone(model, callback) {
  model.on("comm_live_update", callback);
  const session = model.widget_manager?.context?.sessionContext;
  const onStatus = (_, status) => /restarting|terminating|dead/.test(status) && callback();
  session?.statusChanged.connect(onStatus);
  return () => {
    model.off("comm_live_update", callback);
    session?.statusChanged.disconnect(onStatus);
  };
}

// Saving

/** Return the outputs of the cell that holds this view's still, and the still's position among them. */
function findStill(notebook, id) {
  for (const { outputs } of notebook.cells) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      if (outputs.get(index).metadata["nbkit/still"]?.id === id) return { outputs, index };
    }
  }
}

/** Put the view back in its cell, which is still running, in a notebook that was saved before the cell began. */
function restoreOutput(notebook, model) {
  const display = (data, metadata) => ({ output_type: "display_data", data: { "text/plain": "", ...data }, metadata });
  const view = { version_major: 2, version_minor: 0, model_id: model.get("model_id") };
  const cell = [...notebook.cells].find((each) => each.id === model.get("origin").cell);
  cell?.outputs?.fromJSON([
    display({ "application/vnd.jupyter.widget-view+json": view }, { "nbkit/widget": true }),
    display({}, { "nbkit/still": { ...model.get("still").mark, version: 0 } }),
  ]);
}

/** Make the outputs from `first` on those that the kernel has recorded, and leave alone those that are so. */
function replay(outputs, first, recorded) {
  const present = outputs.toJSON();
  const isSameKind = (output, at) =>
    output.output_type === recorded[at]?.output.output_type && output.name === recorded[at].output.name;
  if (!present.slice(first).every(isSameKind)) {
    outputs.fromJSON([...present.slice(0, first), ...recorded.map(({ output }) => output)]);
    return;
  }
  const content = (output) => JSON.stringify(output.text ?? output.data);
  recorded.forEach(({ output, may_change }, at) => {
    const old = present[first + at];
    if (!old) outputs.add(structuredClone(output));
    else if (may_change && content(old) !== content(output)) outputs.set(first + at, structuredClone(output));
  });
}

/** Keep the notebook's copy of the view up to date. A reloaded page gets no outputs from a cell that ran before. */
function keepSaved(model) {
  const context = model.widget_manager?.context;
  if (!context?.model?.cells || !model.get("still").mark.id) return () => {};
  const origin = model.get("origin");
  const isReloaded = Boolean(origin) && origin.client !== model.widget_manager.kernel?.clientId;
  let wantsReplay, replayed;

  // Writing the still costs a rendering, so while the view runs it waits for a save or another urgent reason.
  function update({ isUrgent = false } = {}) {
    const { head, text, mark } = model.get("still");
    const found = findStill(context.model, mark.id);
    if (!found) return;
    const { outputs, index } = found;
    const saved = outputs.get(index).metadata["nbkit/still"];
    if (wantsReplay === undefined) {
      wantsReplay = isReloaded && !saved.has_ended;
      if (wantsReplay) model.send({ action: "replay" });
    }
    const recorded = model.get("recorded");
    if (wantsReplay && recorded && recorded !== replayed) {
      replayed = recorded;
      replay(outputs, index + 1, recorded.outputs);
    }
    const own = { ...mark, has_ended: mark.has_ended && (!wantsReplay || Boolean(replayed?.is_complete)) };
    const isNewer = own.version > saved.version || own.has_ended > saved.has_ended;
    if (isNewer && (isUrgent || mark.has_ended)) {
      const parts = partsOf(model).filter((part) => !part.is_control);
      const data = { "text/plain": text, "text/html": `${head}${parts.map((part) => part.html).join("")}</div>` };
      outputs.set(index, { output_type: "display_data", data, metadata: { "nbkit/still": own } });
    }
  }

  const onSave = (_, state) => state === "started" && update({ isUrgent: true });
  const onChange = () => update();
  context.saveState.connect(onSave);
  model.on("change", onChange);
  context.ready.then(() => {
    const { id, has_ended } = model.get("still").mark;
    const isLost = isReloaded && !has_ended && !findStill(context.model, id);
    if (isLost) restoreOutput(context.model, model);
    update({ isUrgent: isLost });
  });
  const stopWatching = whenKernelIsGone(model, () => update({ isUrgent: true }));
  return () => {
    context.saveState.disconnect(onSave);
    stopWatching();
  };
}

// Showing

/**
 * Have JupyterLab draw the view again if it has given up on it. After a reload it waits two seconds for a widget,
 * and does not look again after its last sleep. A busy page then says "model not found" of one that has come.
 */
async function redrawIfGivenUp(model) {
  const notebook = model.widget_manager?.context?.model;
  const { id } = model.get("still").mark;
  for (let looks = 0; notebook?.cells && id && looks < 20; looks++) {
    await new Promise((resolve) => setTimeout(resolve, 500));
    if (document.querySelector(`.nbkit-live-${id}`)) return;
    const above = document.querySelector(`.nbkit-still-${id}`)?.closest(".jp-OutputArea-child")?.previousElementSibling;
    const found = above?.querySelector(".jp-OutputArea-output.jupyter-widgets") && findStill(notebook, id);
    if (found) return found.outputs.set(found.index - 1, found.outputs.get(found.index - 1).toJSON());
  }
}

/** Replace a part's HTML, and keep its lists open and its focus where they were. */
function setHtml(node, html) {
  const open = [...node.querySelectorAll("details")].map((each) => each.open);
  const focused = [...node.querySelectorAll(CONTROL)].indexOf(document.activeElement);
  node.innerHTML = html;
  node.querySelectorAll("details").forEach((each, at) => (each.open = open[at] ?? each.open));
  node.querySelectorAll(CONTROL)[focused]?.focus({ preventScroll: true });
}

/** Show an ipywidget that is not nbkit's own in `node`, and return its view. */
async function embed(manager, id, node) {
  const view = await manager.create_view(await manager.get_model(id));
  const inner = view.luminoWidget ?? view.pWidget;
  node.replaceChildren();
  // Attaching tells the widget that it is displayed, which some wait for.
  if (inner && node.isConnected) inner.constructor.attach(inner, node);
  else node.append(view.el);
  return view;
}

/** Remove an embedded view. It refuses that unless it is in the page, which its parent may have left. */
function dispose(view) {
  document.body.append(view.el);
  view.remove();
}

/** Let the pointer drag a box over a plot, and pass its edges to `zoom`, as values of the plot's axes. */
function dragToZoom(root, down, zoom) {
  const plot = down.target.closest(".nbkit-chart")?.querySelector(".nbkit-plot");
  if (!plot || down.button !== 0 || down.pointerType === "touch") return;
  const area = plot.firstElementChild.getBoundingClientRect();
  if (down.clientY < area.top || down.clientY > area.bottom) return;
  down.preventDefault();
  const origin = root.getBoundingClientRect();
  const box = root.appendChild(Object.assign(document.createElement("div"), { className: "nbkit-drag" }));
  // A drag along one axis leaves the other as it is.
  const edges = (from, to, low, high) =>
    Math.abs(to - from) < SMALLEST_DRAG_PX
      ? null
      : [Math.max(Math.min(from, to), low), Math.min(Math.max(from, to), high)];
  const across = (event) => edges(down.clientX, event.clientX, area.left, area.right);
  const upright = (event) => edges(down.clientY, event.clientY, area.top, area.bottom);
  const onAxis = (axis, fractions) => {
    const [low, high] = axis.split(" ").map(Number);
    return fractions?.map((fraction) => low + fraction * (high - low)) ?? null;
  };

  function move(event) {
    const [left, right] = across(event) ?? [area.left, area.right];
    const [top, bottom] = upright(event) ?? [area.top, area.bottom];
    box.style.cssText = `left:${left - origin.left}px;top:${top - origin.top}px;width:${right - left}px;
      height:${bottom - top}px;display:${across(event) || upright(event) ? "block" : "none"}`;
  }

  function up(event) {
    removeEventListener("pointermove", move);
    box.remove();
    const steps = onAxis(plot.dataset.x, across(event)?.map((at) => (at - area.left) / area.width));
    const values = onAxis(plot.dataset.y, upright(event)?.map((at) => (area.bottom - at) / area.height).reverse());
    const unlogged = "log" in plot.dataset ? values?.map((exponent) => 10 ** exponent) : values;
    if (steps || values) zoom({ chart: plot.dataset.title, steps, values: unlogged ?? null });
  }

  addEventListener("pointermove", move);
  addEventListener("pointerup", up, { once: true });
}

function render({ model, el }) {
  const root = el.appendChild(document.createElement("div"));
  const note = root.appendChild(document.createElement("div"));
  const shown = new Map();
  let isLive = true;
  let answered = model.get("answered");
  el.classList.add("nbkit-live", `nbkit-live-${model.get("still").mark.id}`);

  function draw() {
    const parts = partsOf(model).filter((part) => isLive || !part.is_control);
    // A click has changed its control, which is put back even if the kernel's answer changes nothing.
    const wasAnswered = answered !== (answered = model.get("answered"));
    for (const [name, entry] of shown) {
      if (parts.some((part) => part.name === name && (isLive || !entry.view))) continue;
      entry.view?.then(dispose);
      entry.node.remove();
      shown.delete(name);
    }
    let previous = note;
    for (const part of parts) {
      if (!shown.has(part.name)) shown.set(part.name, { node: document.createElement("div") });
      const entry = shown.get(part.name);
      entry.node.dataset.nbkitPart = part.name;
      if (previous.nextSibling !== entry.node) previous.after(entry.node);
      previous = entry.node;
      if (part.widget && isLive) entry.view ??= embed(model.widget_manager, part.widget, entry.node);
      else if (entry.html !== part.html || (wasAnswered && part.is_control)) {
        setHtml(entry.node, (entry.html = part.html));
      }
    }
  }

  const partAt = (node) => node.closest("[data-nbkit-part]")?.dataset.nbkitPart;
  const isOwn = (event) => isLive && event.target.closest(".nbkit-live") === el;
  const send = (part, action, value = null) => model.send({ part, action, value });

  root.addEventListener("click", (event) => {
    const button = event.target.closest(`button${CONTROL}`);
    if (!button || !isOwn(event)) return;
    send(partAt(button), button.dataset.nbkitAction);
    if (button.dataset.pressed) Object.assign(button, { textContent: button.dataset.pressed, disabled: true });
  });
  root.addEventListener("change", (event) => {
    const input = event.target;
    if (!input.matches(CONTROL) || !isOwn(event)) return;
    const value = input.type === "checkbox" ? [input.value, input.checked] : input.valueAsNumber;
    send(partAt(input), input.dataset.nbkitAction, value);
  });
  root.addEventListener("pointerdown", (event) => {
    const part = partAt(event.target); // a new frame may replace the plot during the drag
    if (isOwn(event)) dragToZoom(root, event, (box) => send(part, "zoom", box));
  });
  root.addEventListener("dblclick", (event) => {
    if (isOwn(event) && event.target.closest(".nbkit-chart")) send(partAt(event.target), "reset zoom");
  });

  model.on("change", draw);
  draw();
  const stopWatching = whenKernelIsGone(model, () => {
    isLive = false;
    root.classList.add("nbkit-stale");
    if (!model.get("still").mark.has_ended) {
      note.className = "nbkit-not-live";
      note.textContent = "Not live: the kernel ended while this was running.";
    }
    draw();
  });
  return () => {
    stopWatching();
    shown.forEach((entry) => entry.view?.then(dispose));
  };
}

export default {
  initialize({ model }) {
    // Changes that were sent while a reloaded page was fetching this widget have not reached it.
    model.send({ action: "resend" });
    redrawIfGivenUp(model);
    return keepSaved(model);
  },
  render,
};
