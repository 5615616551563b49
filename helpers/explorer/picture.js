// The explorer's picture. It draws a scene from picture.py, in a notebook or in a plain page.
// Labels reach the page only as text nodes and attribute values, never as markup.

const SVG = "http://www.w3.org/2000/svg";
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const MARKS = {
  start: "start",
  goal: "goal",
  "other-goal": "other goal",
  aim: "goal written into the model",
  here: "where the model stands",
  path: "shortest path",
  edge: "other edge",
  chosen: "chosen edge",
  removed: "edge that moves",
  changed: "where it moves to",
  wrong: "model's wrong step",
};

const HINT = "raise the layer and watch the purple move; point at an edge or a token to learn more.";
const GLOW = "A purple glow is attention: the wider, the more. An edge gets the sum over its tokens.";
const WAIT = "Finding this model's channels. That is done once, and takes from seconds to a minute.";
const NO_PROGRAM = "No program is stored for these weights. For a small model, helpers.decompile fits one.";
const PATH = -1; // as the token whose knowledge is shown: the one at the position on the path
const [SLOWEST, FASTEST, WHOLE] = [900, 40, 9000]; // milliseconds: for a layer, and for all
const [BROWN, VIOLET] = ["185, 138, 74", "150, 112, 232"]; // for values below and above zero
const LEGIBLE = 0.92; // the graph is drawn no smaller than this, until the reader zooms out

const range = (count) => [...Array(count).keys()];
const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));
const percent = (share) => `${Math.round(100 * share)}%`;
const unpack = (text) => Float32Array.from(atob(text), (byte) => (byte.charCodeAt(0) / 255) ** 2);
const signedBytes = (text) => Int8Array.from(atob(text), (byte) => byte.charCodeAt(0));
const partName = (layer, head) => `layer ${layer} ${head === null ? "MLP" : `head ${head}`}`;
const purple = (share) => `rgba(112, 66, 214, ${share.toFixed(3)})`;
const ink = (share) => `rgba(${share < 0 ? BROWN : VIOLET}, ${Math.min(1, Math.abs(share)).toFixed(2)})`;
const few = (names) => (names.length > 4 ? `${names.length} nodes` : names.join(", "));
const signed = (value) => `rgba(${value < 0 ? "214, 48, 49" : "24, 110, 200"}, ${Math.abs(value)})`;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS(SVG, tag), attributes, children);
}

function shade(element, share) {
  element.style.backgroundColor = purple(share);
  element.classList.toggle("pc-dark", share > 0.65);
}

function scale(name, low, high, colours) {
  const bar = html("span", { class: "pc-scale" });
  bar.style.backgroundImage = `linear-gradient(to right, ${colours.join(", ")})`;
  return html("span", {}, `${name}: ${low}`, bar, high);
}

// How many edges lead from the nearest of `origins` to each node, or with `from` 1, back to it.
function distances(edges, origins, from) {
  const next = new Map();
  for (const { ends } of edges) next.set(ends[from], [...(next.get(ends[from]) ?? []), ends[1 - from]]);
  const found = new Map(origins.map((node) => [node, 0]));
  for (const [node, far] of found) {
    for (const other of next.get(node) ?? []) if (!found.has(other)) found.set(other, far + 1);
  }
  return found;
}

// The items take one stop of the Tab key between them, and the arrow keys move among them.
function rove(items, columns = 1) {
  items.forEach((item, index) => {
    item.setAttribute("tabindex", index ? -1 : 0);
    item.addEventListener("focus", () => {
      for (const other of items) other.setAttribute("tabindex", other === item ? 0 : -1);
    });
    item.addEventListener("keydown", (event) => {
      if (!ARROWS[event.key]) return;
      const [down, right] = ARROWS[event.key];
      event.preventDefault();
      items[clamp(index + down * columns + right, items.length)].focus();
    });
  });
}

export class Picture {
  // `ask` sends a request to Python, and `moved` tells it the place. A plain page has neither.
  constructor(element, { ask = null, moved = () => {} } = {}) {
    this.root = html("div", { class: "pc-picture" });
    this.live = Boolean(ask);
    this.ask = (request) => {
      this.setBusy(true);
      ask(request);
    };
    this.moved = moved;
    this.zoom = 1;
    this.aiming = false; // whether a click on a node re-aims the search
    element.replaceChildren(this.root);
  }

  show(scene, place) {
    const hasFocus = this.root.contains(document.activeElement);
    const focused = hasFocus && document.activeElement.dataset.key;
    const sameGraph = String(this.scene?.graph.frame) === String(scene.graph.frame);
    const scrolled = [this.pane, this.grid].map((part) => [part?.scrollLeft, part?.scrollTop]);
    if (!sameGraph) this.zoom = 1;
    if (hasFocus) document.activeElement.blur(); // while the scene that it belongs to is still there
    this.scene = scene;
    this.attention = unpack(scene.attention);
    this.leads = scene.steps.map((step) => unpack(step.leads));
    this.variables = (scene.knowledge?.variables ?? []).map((v) => ({ ...v, values: signedBytes(v.values) }));
    this.edges = scene.graph.edges.slice(0, scene.graph.listed);
    this.toGoal = distances(this.edges, scene.goals, 1);
    this.hasParts = this.live && scene.tokens.length > 0; // that can be switched off
    this.asked = this.written = this.listed = null;
    this.stop();
    this.readout = html("div", { class: "pc-readout", role: "status" });
    this.marks = { nodes: [], edges: [], tokens: [], cells: [], leads: [], switches: [], changes: [] };
    const [, , width, height] = scene.graph.frame;
    const style = `--width: ${LEGIBLE * width}px; --height: ${LEGIBLE * height}px`;
    this.root.classList.toggle("pc-maze", scene.graph.walls.length > 0);
    // What a click can lengthen comes after what is clicked, so nothing moves under the pointer.
    this.root.replaceChildren(
      this.live ? "" : html("div", {}, html("b", {}, "Try: "), HINT),
      this.sliders(),
      html("div", { class: "pc-panels", style }, this.graph(), this.overview()),
      this.summary(),
      this.key(),
      this.readout,
      scene.comparison ? this.comparison() : "",
      (this.program = html("div", { class: "pc-program" })),
      scene.tokens.length ? this.tokens() : "",
    );
    this.draw(place);
    if (sameGraph) [this.pane, this.grid].forEach((part, index) => part.scrollTo(...scrolled[index]));
    else this.frame();
    if (focused) this.root.querySelector(`[data-key="${focused}"]`)?.focus({ preventScroll: true });
  }

  setBusy(busy) {
    this.root.setAttribute("aria-busy", busy);
    this.point(null, busy ? "Running the model…" : "");
  }

  // The parts of the picture, built once for each scene.

  summary() {
    const { model, off, comparison } = this.scene;
    const answer = ({ summary, right }) => html("span", { class: right ? "" : "pc-alert" }, summary);
    const chip = (text, title, onclick) => html("button", { class: "pc-chip", title, onclick }, `${text} ×`);
    const chips = off.map((part) => chip(partName(...part), "Switch it on again", () => this.toggle(...part)));
    const aims = this.aims().map(({ key, name }) => chip(name, "Take this goal away", () => this.aim(key, true)));
    return html(
      "div",
      { class: "pc-summary" },
      html("b", {}, `Model: ${model}. `),
      answer(this.scene),
      chips.length ? [html("b", { class: "pc-alert" }, " Switched off: "), chips] : "",
      aims.length ? [html("b", {}, " The prompt is unchanged. Re-aimed at: "), aims] : "",
      comparison && html("div", {}, answer(comparison)),
    );
  }

  sliders() {
    const { layers, heads, steps } = this.scene;
    const sizes = { Layer: layers, Head: heads, "Position on the path": steps.length };
    this.inputs = [];
    const rows = Object.entries(sizes).map(([name, size], axis) => {
      const input = html("input", { type: "range", min: 0, max: size - 1, "aria-label": name });
      const value = html("b");
      input.dataset.key = `slider-${axis}`;
      input.disabled = size === 1;
      input.oninput = () => {
        this.move(this.place.with(axis, input.valueAsNumber));
        if (axis === 2) this.centre();
      };
      this.inputs.push({ input, value });
      return html("label", axis === 1 && size === 1 ? { hidden: "" } : {}, name, input, value);
    });
    const zoom = html("input", { type: "range", min: 0.3, max: 3, step: 0.1, "aria-label": "Zoom" });
    zoom.value = this.zoom;
    zoom.dataset.key = "zoom";
    zoom.oninput = () => this.zoomTo(zoom.valueAsNumber);
    this.zoomSlider = zoom;
    const zooming = html("label", {}, "Zoom", zoom);
    const onclick = () => (this.timer ? this.stop() : this.play());
    this.player = html("button", { class: "pc-play", "data-key": "play", onclick }, "Play");
    return html("div", { class: "pc-sliders" }, this.player, rows, zooming, this.modes());
  }

  modes() {
    const list = (name, texts, choose) => {
      const onchange = ({ target }) => choose(target.selectedIndex);
      const options = texts.map((text) => html("option", {}, text));
      return html("select", { "aria-label": name, "data-key": name, onchange }, options);
    };
    const paint = (index) => this.move(this.place.with(3, index ? PATH : null));
    this.mode = list("Paint", ["attention", "what a token knows"], paint);
    const click = list("A click", ["changes the goal", "re-aims the search"], (index) => (this.aiming = index > 0));
    click.selectedIndex = Number(this.aiming);
    return [
      (this.live || this.scene.knowledge) && html("label", {}, "Paint", this.mode),
      this.live && html("label", {}, "A click on a node", click),
    ];
  }

  // Python hears of the place only when it stops.
  play() {
    const last = this.scene.layers - 1;
    const frame = Math.max(FASTEST, Math.min(SLOWEST, WHOLE / this.scene.settled));
    if (this.place[0] === last) this.visit(0);
    this.player.textContent = "Pause";
    this.timer = setInterval(() => {
      this.visit(this.place[0] < this.scene.settled ? this.place[0] + 1 : last);
      if (this.place[0] === last) this.stop();
    }, frame);
  }

  // Of several heads, Play shows the one that writes most.
  visit(layer) {
    const size = (variable) => Math.max(...this.values(variable, this.place[3]));
    const own = this.onEdges ? this.variables.filter((v) => v.layer === layer && v.head !== null) : [];
    const head = own.sort((a, b) => size(b) - size(a))[0]?.head ?? this.place[1];
    this.move(this.place.with(0, layer).with(1, head));
  }

  stop() {
    if (!this.timer) return;
    this.timer = clearInterval(this.timer);
    this.player.textContent = "Play";
    this.moved(this.place, true);
  }

  zoomTo(zoom) {
    this.zoomSlider.value = this.zoom = zoom;
    this.pane.style.setProperty("--zoom", zoom);
    this.centre();
  }

  // A search is best watched whole, so a graph with a variable painted on it shrinks to fit its pane.
  frame() {
    const { clientWidth, clientHeight, scrollWidth, scrollHeight } = this.pane;
    const fits = Math.floor(10 * this.zoom * Math.min(clientWidth / scrollWidth, clientHeight / scrollHeight));
    this.zoomTo(this.place[3] !== null && fits ? Math.max(0.3, fits / 10) : this.zoom);
  }

  // Of a graph that is larger than its pane, show where the model stands.
  centre() {
    const node = this.marks.nodes[this.scene.steps[this.place[2]].node].element;
    const [at, pane] = [node, this.pane].map((element) => element.getBoundingClientRect());
    this.pane.scrollBy(at.x - pane.x - pane.width / 2, at.y - pane.y - pane.height / 2);
  }

  graph() {
    const { nodes, edges, frame, walls } = this.scene.graph;
    const [glows, ends] = [svg("g"), svg("g")];
    const links = edges.map((edge, index) => this.edge(edge, index, glows));
    const boxes = nodes.map((node, index) => this.node(node, index, glows, ends));
    const [x, y, width, height] = frame;
    const rock = svg("rect", { class: "pc-rock", x, y, width, height });
    const sides = svg("path", { class: "pc-walls", d: walls.map(([a, b]) => `M${a} L${b}`).join(" ") });
    const drawn = walls.length ? [rock, boxes, sides, glows, links, ends] : [glows, links, ends, boxes];
    rove(this.marks.nodes.map((mark) => mark.element));
    this.caption = html("div", { class: "pc-caption" });
    const picture = svg("svg", { viewBox: frame.join(" "), role: "group", "aria-label": "The graph" }, drawn);
    this.pane = html("div", { class: "pc-pane" }, picture);
    this.pane.style.setProperty("--zoom", this.zoom);
    return html("div", { class: "pc-graph" }, this.caption, this.pane);
  }

  edge({ name, kind, curve, arrow }, index, glows) {
    const d = `M${curve[0]} C${curve.slice(1).join(" ")}`;
    const whole = `${d} L${arrow[1] ?? curve.at(-1)}`;
    const glow = glows.appendChild(svg("path", { class: "pc-glow", d: whole }));
    const isDrawn = arrow.length || kind !== "edge"; // a maze's passage is only a gap in a wall
    const element = svg(
      "g",
      { class: `pc-link pc-${kind}`, "data-edge": name },
      isDrawn && [svg("path", { class: "pc-reach", d: whole }), svg("path", { class: "pc-line", d })],
      arrow.length && svg("polygon", { points: arrow.join(" ") }),
    );
    const listed = index < this.scene.graph.listed;
    const describe = () => {
      if (!listed) return `${name} is not an edge of this graph: ${MARKS[kind]}.`;
      if (this.onEdges) return `Click to ${this.place[3] === index ? "go back to the path" : "keep this edge"}.`;
      return `Edge ${name} gets ${percent(this.shares[index])} of the attention.`;
    };
    const groups = listed ? [index] : [];
    if (listed) element.onclick = () => this.keep(index);
    this.marks.edges.push({ element, glow, groups });
    return this.pointable(element, groups, describe);
  }

  node({ key, name, role, x, y, width, height, lines }, index, glows, ends) {
    const { fontSize, lineHeight, corner, walls } = this.scene.graph;
    const box = { x: x - width / 2, y: y - height / 2, width, height, rx: walls.length ? 0 : corner };
    const glow = glows.appendChild(svg("rect", { class: "pc-glow", ...box }));
    const end = { class: `pc-end pc-${role}` }; // a fill may mean a value, so this says the role
    if (role)
      ends.append(walls.length ? svg("circle", { ...end, cx: x, cy: y, r: 8 }) : svg("rect", { ...end, ...box }));
    const texts = lines.map((line, row) => {
      const at = { x, y: y + lineHeight * (row - (lines.length - 1) / 2) };
      // The box was measured in matplotlib's fonts, and the browser's may be wider.
      const size = Math.min(fontSize, (fontSize * (width - 4)) / textWidth(line, fontSize));
      return svg("text", { ...at, "font-size": size }, line);
    });
    const names = { "aria-label": `node ${name}`, "data-key": `node-${index}` };
    const kind = { class: `pc-node pc-${role}`, role: this.live ? "button" : "img" };
    const paint = svg("rect", { class: "pc-fill", ...box });
    const element = svg("g", { ...kind, ...names }, svg("rect", box), paint, texts);
    if (this.live) {
      const choose = ({ shiftKey }) =>
        this.aiming ? this.aim(key, shiftKey) : this.ask([shiftKey ? "start" : "goal", key]);
      element.onclick = choose;
      element.onkeydown = (event) => {
        if (!["Enter", " "].includes(event.key)) return;
        event.preventDefault();
        choose(event);
      };
    }
    const groups = this.scene.groups.flatMap((group, number) => (group.node === index ? number : []));
    const clicks = () =>
      this.aiming
        ? " Click to aim the search at it, or Shift-click to add it to the aim."
        : " Click to make it the goal, or Shift-click for the start.";
    const describe = () =>
      `Node ${name}` +
      (this.held ? ` is ${this.held[index].toFixed(2)} in this variable` : "") +
      (groups.length && !this.knowing ? ` gets ${percent(this.total(groups))} as the goal or on the path.` : ".") +
      (this.live ? clicks() : "");
    this.marks.nodes.push({ element, glow, paint, groups });
    return this.pointable(element, groups, describe);
  }

  // Beside the graph: the variable and its key, and a row for each layer.
  overview() {
    const { layers, heads, fewHeads, groups, graph } = this.scene;
    const label = (text) => html("span", { class: "pc-axis" }, text);
    const top = [label("layer"), range(heads).map((head) => label(fewHeads ? `head ${head}` : `${head}`))];
    this.marks.leads = range(layers).map((layer) => {
      return this.pointable(html("span", { class: "pc-cell pc-lead" }), [], () => this.lead(layer).sentence);
    });
    const rows = range(layers).map((layer) => [
      label(`${layer}`),
      range(heads).map((head) => this.cell(layer, head)),
      this.hasParts && html("span", { class: "pc-cell pc-mlp" }, this.switch(layer, null)),
      this.marks.leads[layer],
    ]);
    rove(
      this.marks.cells.map((cell) => cell.button),
      heads,
    );
    rove(this.marks.switches, heads + 1);
    // A cell is wide enough for any edge or node, so that no two are cut to one text.
    const widest = (names) => Math.ceil(Math.max(...names.map((name) => textWidth(name, 11))));
    const nodes = graph.nodes.map((node) => `path: ${node.brief}`);
    const text = fewHeads ? widest([...groups.slice(0, graph.listed).map((group) => group.brief), ...nodes]) : 2;
    const [width, last] = [text + (this.hasParts ? 19 : 6), Math.max(84, widest(nodes) + 20)];
    this.grid = html("div", { class: "pc-grid" }, top, this.hasParts && label("MLP"), label("leading child"), rows);
    const mlp = this.hasParts ? "max-content" : "";
    this.grid.style.gridTemplateColumns = `max-content repeat(${heads}, minmax(${width}px, 1fr)) ${mlp} ${last}px`;
    this.grid.classList.toggle("pc-dense", !fewHeads);
    const onchange = () => this.move(this.place.with(4, this.chooser.value));
    this.chooser = html("select", { "aria-label": "Variable", "data-key": "variable", onchange });
    this.words = html("div", { class: "pc-words" });
    this.heading = html("div", { class: "pc-caption" });
    const style = `flex-basis: ${Math.max(330, 80 + last + heads * (width + 2))}px`;
    const variable = html("label", { class: "pc-variable" }, "Variable ", this.chooser, (this.origin = html("span")));
    return html("div", { class: "pc-overview", style }, variable, this.words, this.heading, this.grid);
  }

  cell(layer, head) {
    const choose = () => {
      const [, lastHead, position, token, name] = this.place;
      this.move([layer, head, position, token, head === lastHead ? name : null]);
    };
    const button = html("button", { "data-key": `cell-${layer}-${head}`, onclick: choose });
    button.addEventListener("keyup", (event) => ARROWS[event.key] && choose());
    const element = html("span", { class: "pc-cell" }, this.hasParts && this.switch(layer, head), button);
    element.classList.toggle("pc-off", this.isOff(layer, head));
    const cell = { layer, head, element, button, groups: [] };
    this.marks.cells.push(cell);
    this.pointable(button, cell.groups, () => button.getAttribute("aria-label"));
    return element;
  }

  switch(layer, head) {
    const name = `${partName(layer, head)} is on`;
    const box = html("input", { type: "checkbox", "aria-label": name });
    box.dataset.key = `switch-${layer}-${head}`;
    box.title = `Switch ${partName(layer, head)} off or on`;
    box.checked = !this.isOff(layer, head);
    box.onclick = (event) => {
      event.preventDefault(); // the tick follows the scene, which Python will send
      this.toggle(layer, head);
    };
    this.marks.switches.push(box);
    return box;
  }

  key() {
    const { nodes, edges } = this.scene.graph;
    const used = new Set(["here", "chosen", ...nodes.map((n) => n.role), ...edges.map((e) => e.kind)]);
    const marks = Object.entries(MARKS)
      .filter(([kind]) => used.has(kind))
      .map(([kind, name]) => html("span", {}, html("i", { class: `pc-swatch pc-${kind}` }), name));
    const attention = scale("attention", "0", "100%", [purple(0), purple(1)]);
    return html("div", { class: "pc-key" }, marks, attention);
  }

  tokens() {
    const { tokens, tokenGroups, groups, steps } = this.scene;
    const runs = [];
    tokens.forEach((label, index) => {
      const group = tokenGroups[index];
      const element = html("span", { class: "pc-token", "data-key": `token-${index}` }, label);
      const describe = () =>
        index > steps[this.place[2]].token
          ? `Token “${label}” comes later, and cannot be read from here.`
          : `Token “${label}” gets ${percent(this.row[index])} of the attention, and ` +
            `${groups[group].name} gets ${percent(this.shares[group])} in all.`;
      this.marks.tokens.push({ element, groups: [group] });
      const keep = () => this.keep(group < this.scene.graph.listed ? group : PATH);
      fill(element, { onclick: keep, onkeydown: ({ key }) => key === "Enter" && keep() }, []);
      if (group !== tokenGroups[index - 1]) runs.push(html("span", { class: "pc-run" }));
      runs.at(-1).append(this.pointable(element, [group], describe));
      runs.at(-1).dataset.region = this.region(group);
    });
    rove(this.marks.tokens.map((mark) => mark.element));
    const word = (region) => html("span", { "data-region": region }, region);
    const text = ["This head's attention on the tokens: the ", word("edge list"), ", the ", word("goal")];
    return html(
      "div",
      {},
      html("div", { class: "pc-caption" }, text, " and the ", word("path"), " so far. The boxed token reads."),
      html("div", { class: "pc-tokens" }, runs),
    );
  }

  comparison() {
    const { tokens, columns, edges, effect, fork, gained, lost } = this.scene.comparison;
    const less = unpack(lost);
    this.difference = unpack(gained).map((more, index) => more - less[index]);
    const square = (token, describe) => {
      const groups = edges[token] < 0 ? [] : [edges[token]];
      return this.pointable(html("span", { class: "pc-square" }), groups, describe);
    };
    const squares = effect.map((row, layer) =>
      row.map((value, token) => {
        const text = `Patching “${tokens[token]}” at layer ${layer} has an effect of ${value}.`;
        const element = square(token, () => text);
        element.style.backgroundColor = signed(value);
        return element;
      }),
    );
    this.marks.changes = tokens.map((label, token) =>
      square(token, () => {
        const change = this.change(token);
        const size = `${percent(Math.abs(change))} ${change < 0 ? "less" : "more"}`;
        return `At node ${fork}, this head gives “${label}” ${size} than in the other problem.`;
      }),
    );
    rove([...squares.flat(), ...this.marks.changes], tokens.length);
    const label = (text) => html("span", { class: "pc-axis" }, text);
    const every = Math.ceil(effect.length / 6);
    const map = html(
      "div",
      { class: "pc-map" },
      squares.map((row, layer) => [label(layer % every ? "" : `layer ${layer}`), row]),
      html("span", { class: "pc-axis pc-tall" }, "attention"),
      this.marks.changes,
      html("span", { class: "pc-axis pc-tall" }, "token"),
      this.columnLabels(),
    );
    // Every column is as wide, and an edge's tokens share one.
    const tracks = columns.map(({ cells }) => `repeat(${cells}, minmax(${12 / cells}px, ${1 / cells}fr))`);
    map.style.gridTemplateColumns = `max-content ${tracks.join(" ")}`;
    map.style.setProperty("--row", `${Math.floor(11 / every)}px`);
    const text =
      `Patching, with every part on: how far one token, copied from this problem into the other, ` +
      `restores the choice at node ${fork}. Last row: this head's attention, here minus there. `;
    const key = scale("scale", "−1", "1", [signed(-1), signed(0), signed(1)]);
    return html("div", {}, html("div", { class: "pc-caption" }, text, key), map);
  }

  // They stand on end if the longest would not fit its column.
  columnLabels() {
    const { columns } = this.scene.comparison;
    const room = ((this.root.clientWidth || 800) - 70) / columns.length;
    const upright = columns.some(({ label }) => textWidth(label, 10) > room);
    return columns.map(({ label, cells, region }) => {
      const look = { class: "pc-column", style: `grid-column: span ${cells}`, "data-region": region };
      return html("span", look, html("span", { class: upright ? "pc-upright" : "" }, label));
    });
  }

  // What changes with the layer, the head and the position. None of it needs Python.

  move(place) {
    this.draw(place);
    this.moved(this.place, !this.timer);
  }

  draw(place) {
    const { layers, heads, steps, graph, knowledge } = this.scene;
    this.place = [layers, heads, steps.length].map((size, axis) => clamp(place[axis], size));
    this.place.push(this.live || knowledge ? (place[3] ?? null) : null, place[4] ?? null);
    const [layer, head, position, token] = this.place;
    this.knowing = token !== null && Boolean(knowledge) && !knowledge.fault;
    this.onEdges = this.knowing && knowledge.onEdges;
    this.root.classList.toggle("pc-knowing", this.knowing);
    this.mode.selectedIndex = Number(token !== null);
    const step = steps[position];
    this.here = graph.nodes[step.node].name;
    this.row = this.read(layer, head);
    this.shares = this.byGroup(this.row);

    this.inputs.forEach(({ input, value }, axis) => {
      input.value = this.place[axis];
      value.textContent = axis === 2 ? `node ${this.here}` : this.place[axis];
    });
    for (const mark of [...this.marks.edges, ...this.marks.nodes]) {
      const total = this.knowing ? 0 : this.total(mark.groups);
      // A maze's frontier shares one head, so each of its edges gets little.
      const share = total > (graph.walls.length ? 0.002 : 0.01) ? total : 0;
      if (share === mark.share) continue;
      mark.share = share;
      mark.glow.style.stroke = share ? purple((graph.walls.length ? 0.4 : 0.12) + 0.6 * share) : "none";
      mark.glow.style.strokeWidth = 6 + 12 * share;
    }
    this.marks.nodes.forEach(({ element }, node) => element.classList.toggle("pc-here", node === step.node));
    this.marks.tokens.forEach(({ element }, index) => {
      shade(element, this.row[index]);
      element.classList.toggle("pc-here", index === step.token);
      element.classList.toggle("pc-later", index > step.token);
    });
    const chosen = this.marks.cells[layer * heads + head];
    for (const cell of this.marks.cells) cell.button.setAttribute("aria-pressed", cell === chosen);
    this.marks.changes.forEach((element, index) => (element.style.backgroundColor = signed(this.change(index))));
    this.point(null);
    reveal(this.grid, chosen.element);
    if (token !== null && !knowledge && !this.asked) {
      this.asked = true;
      this.ask(["learn", null]);
    }
  }

  keep(token) {
    if (this.onEdges) this.move(this.place.with(3, this.place[3] === token ? PATH : token));
  }

  // What a head has written: the variable that was chosen by name, or else its first.
  variable(layer, head, name = null) {
    const own = this.variables.filter((variable) => variable.layer === layer);
    return own.find((variable) => variable.name === name) ?? own.find((variable) => variable.head === head);
  }

  // Its value for each node. If it has one row, then every token of the path holds that.
  values({ values, unit }, token) {
    const { nodes, listed } = this.scene.graph;
    const first = ((token === PATH ? listed + this.place[2] : token) * nodes.length) % values.length;
    return Array.from(values.subarray(first, first + nodes.length), (level) => level * unit);
  }

  darkest(variable, token) {
    const values = this.values(variable, token);
    const found = range(values.length).filter((node) => values[node] >= 0.4 * variable.full);
    return found.sort((a, b) => values[b] - values[a]);
  }

  // The nodes that are painted, by where they lie in the graph, so that the words match the picture.
  inWords(nodes, token) {
    const { children } = this.scene.steps[this.place[2]];
    const areChildren = String(nodes.toSorted()) === String(children.toSorted());
    if (token === PATH && children.length > 1 && areChildren) return `the children of node ${this.here}`;
    const relation = token === PATH ? (node) => this.toPath(node) : this.toEdge(this.edges[token]);
    const kinds = {};
    nodes.sort((a, b) => (this.toGoal.get(a) ?? 1e9) - (this.toGoal.get(b) ?? 1e9));
    for (const node of nodes) {
      const [kind, far] = relation(node);
      (kinds[kind] ??= []).push({ far, name: this.scene.graph.nodes[node].brief });
    }
    const phrases = Object.entries(kinds).map(([kind, members]) => {
      members.sort((a, b) => a.far - b.far);
      const [near, far] = [members[0].far, members.at(-1).far];
      const span = near < far ? `${near} to ${far} edges ` : far === 1 ? "1 edge " : `${far} edges `;
      return `${few(members.map(({ name }) => name))} (${far ? span : ""}${kind})`;
    });
    return phrases.join("; ") || "no node";
  }

  toPath(node) {
    if (this.toGoal.get(node) === 0) return ["the goal"];
    if (node === this.scene.steps[this.place[2]].node) return ["its own node"];
    return this.toGoal.has(node) ? ["back from the goal", this.toGoal.get(node)] : ["no way to the goal"];
  }

  toEdge({ ends }) {
    const before = distances(this.edges, [ends[0]], 1);
    const after = distances(this.edges, [ends[1]], 0);
    return (node) => {
      if (ends.includes(node)) return ["on this edge"];
      if (before.get(node) <= (after.get(node) ?? Infinity)) return ["before this edge", before.get(node)];
      return after.has(node) ? ["after this edge", after.get(node)] : ["neither before nor after it"];
    };
  }

  paintKnowledge(token) {
    const [layer, head, , , name] = this.place;
    const variable = this.knowing && this.variable(layer, head, name);
    this.held = variable && this.values(variable, token);
    this.marks.nodes.forEach((mark, node) => {
      const colour = this.held ? ink(this.held[node] / variable.full) : "none";
      if (colour !== mark.colour) mark.paint.style.fill = mark.colour = colour;
    });
    const names = this.variables.filter((each) => each.layer === layer).map((each) => each.name);
    if (String(names) !== this.chooser.dataset.names) {
      this.chooser.replaceChildren(...names.map((text) => html("option", {}, text)));
      this.chooser.dataset.names = names;
    }
    this.chooser.value = variable?.name;
    this.origin.textContent = variable ? ` ${variable.origin}` : "";
    this.words.replaceChildren(...this.explain(variable, token).map((line) => html("div", {}, line)));
    this.showProgram(layer, variable?.name);

    const off = this.isOff(layer, head) ? " It is switched off." : "";
    const who = token === PATH ? `node ${this.here} on the path` : `edge ${this.edges[token]?.name}`;
    this.caption.textContent = this.knowing
      ? `What the token of ${who} knows, after layer ${layer}.`
      : `What layer ${layer}, head ${head} reads at node ${this.here}.${off}`;
  }

  // The lines of the key that stands beside the graph.
  explain(variable, token) {
    const { knowledge } = this.scene;
    const [layer, head] = this.place;
    if (token === null) return [GLOW];
    if (!this.knowing) return [knowledge?.fault ?? WAIT];
    if (!variable) return [`Head ${head} of layer ${layer} writes no variable, so no node is filled.`];
    const full = variable.full.toFixed(1);
    const share = knowledge.explained[layer];
    return [
      scale("Fill is each node's number", `−${full}`, full, [-1, 0, 1].map(ink)),
      [html("b", {}, "It holds most: "), `${this.inWords(this.darkest(variable, token), token)}.`],
      share !== undefined && `Variables explain ${percent(share)} of how this layer tells nodes apart.`,
    ];
  }

  // The rows do not depend on the chosen layer, so Play never writes them again.
  writeRows(token) {
    const { graph, fewHeads } = this.scene;
    const state = String([this.knowing, token, this.place[2], this.onEdges || this.place[4]]);
    if (state === this.written) return;
    this.written = state;
    const known = this.onEdges ? "The nodes that each head writes" : "The nodes held after each layer";
    const what = this.knowing ? known : "The edge or node that each head reads most";
    this.heading.textContent = `${what}${fewHeads ? "" : ", by strength"}. Click one.`;
    for (const cell of this.marks.cells) {
      const { share, brief, text, group } = this.knowing ? this.writes(cell, token) : this.reads(cell);
      const isOff = this.isOff(cell.layer, cell.head);
      cell.groups[0] = group;
      shade(cell.element, isOff ? 0 : share);
      cell.button.textContent = !fewHeads ? "" : isOff ? "off" : brief;
      const off = isOff ? " It is switched off." : "";
      cell.button.setAttribute("aria-label", `Layer ${cell.layer}, head ${cell.head} ${text}.${off}`);
    }
    this.marks.leads.forEach((element, layer) => {
      const { child, share, isRight } = this.lead(layer);
      const mark = isRight ? "✓" : "✗";
      element.textContent = child === undefined ? "none" : `${graph.nodes[child].brief} ${mark} ${percent(share)}`;
      element.style.setProperty("--share", child === undefined ? "0%" : percent(share));
      element.classList.toggle("pc-astray", !isRight);
    });
  }

  reads({ layer, head }) {
    const shares = this.byGroup(this.read(layer, head)).slice(0, -1);
    const group = shares.reduce((best, share, index) => (share > shares[best] ? index : best), 0);
    const [share, { name, brief }] = [shares[group], this.scene.groups[group]];
    if (share < 0.01) return { share: 0, brief: "", text: "gives no edge or node 1%" };
    return { share, brief, group, text: `gives ${percent(share)} to ${name}` };
  }

  writes({ layer, head }, token) {
    const variable = this.variable(layer, head, this.onEdges ? null : this.place[4]);
    if (!variable) return { share: 0, brief: "", text: "writes no variable" };
    const listed = few(this.darkest(variable, token).map((node) => this.scene.graph.nodes[node].brief));
    const most = Math.min(1, Math.max(0, ...this.values(variable, token)) / variable.full);
    const named = `${variable.name}: ${listed || "no node"}`;
    const brief = this.scene.heads === 1 && !variable.name.startsWith("head") ? named : listed;
    return { share: this.scene.fewHeads ? most / 4 : most, brief, text: `writes ${named}` };
  }

  // A child leads if it is five points ahead of every other.
  lead(layer) {
    const { children, right } = this.scene.steps[this.place[2]];
    const shares = this.leads[this.place[2]].subarray(layer * children.length);
    const ranked = range(children.length).sort((a, b) => shares[b] - shares[a]);
    const [first = 0, second = 0] = ranked.map((index) => shares[index]);
    const child = first - second >= 0.05 ? children[ranked[0]] : undefined;
    const name = (index) => this.scene.graph.nodes[children[index]].brief;
    const listed = ranked.slice(0, 4).map((index) => `${name(index)} (${percent(shares[index])})`);
    const when = layer < this.scene.layers - 1 ? `If it skipped from layer ${layer} to its last layer` : "In the end";
    const what = this.scene.tokens.length ? `step from ${this.here} to` : `weigh the children of ${this.here} so`;
    const sentence = `${when}, the model would ${what}: ${listed.join(", ") || "no child"}.`;
    return { child, share: first, isRight: right.includes(child), sentence };
  }

  showProgram(layer, name) {
    if (this.listed === `${layer} ${name}`) return;
    this.listed = `${layer} ${name}`;
    const source = this.scene.program?.[layer];
    const caption = (text) => html("div", { class: "pc-caption" }, text);
    if (!this.scene.program) return this.program.replaceChildren(caption(NO_PROGRAM));
    if (!source) return this.program.replaceChildren(caption(`The program has no lines for layer ${layer}.`));
    const sets = (line) => line.match(/^ *(\w+)\S* .*=/)?.[1] === String(name);
    const lines = source
      .trimEnd()
      .split("\n")
      .map((line) => html(sets(line) ? "mark" : "span", {}, `${line}\n`));
    const listing = html("pre", { tabindex: 0 }, lines);
    this.program.replaceChildren(caption(`The lines of the model's program that layer ${layer} runs:`), listing);
    if (listing.querySelector("mark")) reveal(listing, listing.querySelector("mark"));
  }

  // A traced search attends alike from every node of the path, so it has one row for them all.
  read(layer, head) {
    const {
      layers,
      heads,
      tokenGroups: { length },
    } = this.scene;
    const rows = this.attention.length / (layers * heads * length);
    const first = ((layer * heads + head) * rows + (this.place[2] % rows)) * length;
    return this.attention.subarray(first, first + length);
  }

  change(token) {
    const [layer, head] = this.place;
    return this.difference[(layer * this.scene.heads + head) * this.marks.changes.length + token];
  }

  byGroup(row) {
    const shares = this.scene.groups.map(() => 0);
    row.forEach((share, token) => (shares[this.scene.tokenGroups[token]] += share));
    return shares;
  }

  total(groups) {
    return groups.reduce((sum, group) => sum + this.shares[group], 0);
  }

  region(group) {
    const { graph, groups } = this.scene;
    if (group <= graph.listed) return group < graph.listed ? "edge list" : "goal";
    return group < groups.length - 1 ? "path" : "";
  }

  isOff(layer, head) {
    return this.scene.off.some((part) => part[0] === layer && part[1] === head);
  }

  toggle(layer, head) {
    this.ask(["toggle", [layer, head]]);
  }

  aims() {
    return this.scene.graph.nodes.filter((node) => node.role === "aim");
  }

  // At one node; or, keeping the other goals, add it or take it away.
  aim(key, keepOthers) {
    const keys = this.aims().map((node) => node.key);
    const others = keepOthers ? keys.filter((other) => other !== key) : [];
    this.ask(["aim", keys.includes(key) ? others : [...others, key]]);
  }

  // Pointing at something, with the mouse or the keyboard, lights up its counterparts.

  pointable(element, groups, describe) {
    const enter = () => this.point(groups, describe());
    const leave = () => this.point(null);
    const events = { onmouseenter: enter, onfocus: enter, onmouseleave: leave, onblur: leave };
    return fill(element, events, []);
  }

  point(groups, text = "") {
    const { edges, nodes, tokens } = this.marks;
    const edge = this.onEdges ? groups?.find((group) => group < this.scene.graph.listed) : undefined;
    const token = edge ?? this.place[3];
    this.paintKnowledge(token);
    this.writeRows(token);
    if (this.knowing && token !== PATH) groups = [token];
    for (const mark of [...edges, ...nodes, ...tokens]) {
      const isLit = mark.groups.some((group) => groups?.includes(group));
      if (isLit !== mark.isLit) mark.element.classList.toggle("pc-lit", (mark.isLit = isLit));
    }
    const ranked = range(this.shares.length).sort((a, b) => this.shares[b] - this.shares[a]);
    const most = ranked
      .slice(0, 4)
      .filter((group, rank) => !rank || this.shares[group] >= 0.05)
      .map((group) => `${this.scene.groups[group].name} (${percent(this.shares[group])})`);
    const usual = this.knowing ? this.lead(this.place[0]).sentence : `Most read: ${most.join(", ")}.`;
    this.readout.textContent = text || usual;
  }
}

// Scroll a box just enough to show a part of it. `scrollIntoView` would move the page too.
function reveal(box, part) {
  const [outer, inner] = [box, part].map((element) => element.getBoundingClientRect());
  box.scrollTop += Math.min(0, inner.top - outer.top - 18) + Math.max(0, inner.bottom - outer.bottom + 4);
}

const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, size) {
  ruler.font = `${size}px system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

// JupyterLab takes the arrow keys for itself, unless the very element in focus tells it not to.
function keepKeys({ target }) {
  if (target.closest(".pc-explorer")) target.setAttribute("data-lm-suppress-shortcuts", "");
}

function render({ model, el }) {
  const picture = new Picture(el, {
    ask: (request) => model.send(request),
    moved: (place, isSettled) => {
      model.set("place", place);
      if (isSettled) model.save_changes();
    },
  });
  const show = () => picture.show(model.get("scene"), model.get("place"));
  model.on("change:scene", () => {
    const wasComparing = picture.scene.comparison;
    show();
    if (!wasComparing) el.querySelector(".pc-map")?.scrollIntoView({ block: "nearest" });
  });
  model.on("change:place", () => {
    if (String(model.get("place")) !== String(picture.place)) picture.draw(model.get("place"));
  });
  model.on("change:busy", () => picture.setBusy(model.get("busy")));
  document.addEventListener("focusin", keepKeys);
  show();
  requestAnimationFrame(() => picture.frame()); // once it is on the page, and has a size
}

export default { render };
