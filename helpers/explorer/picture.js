// The explorer's picture. It draws a scene from picture.py, in a notebook or in a plain page.
// Labels reach the page only as text nodes and attribute values, never as markup.

const SVG = "http://www.w3.org/2000/svg";
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const MARKS = {
  start: "start",
  goal: "goal",
  "other-goal": "other goal",
  here: "standing here",
  path: "shortest path",
  edge: "other edge",
  removed: "edge that moves",
  changed: "where it moves to",
  wrong: "model's wrong step",
};

const HINT = "raise the layer and watch the purple move; point at an edge or a token to learn more.";
const PATH = -1; // as the token whose knowledge is shown: the one at the position on the path
const FRAME = 900; // milliseconds a layer, when playing
const LEGIBLE = 0.92; // the graph is drawn no smaller than this, until the reader zooms out

const range = (count) => [...Array(count).keys()];
const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));
const percent = (share) => `${Math.round(100 * share)}%`;
const unpack = (text) => Float32Array.from(atob(text), (byte) => (byte.charCodeAt(0) / 255) ** 2);
const partName = (layer, head) => `layer ${layer} ${head === null ? "MLP" : `head ${head}`}`;
const purple = (share) => `rgba(112, 66, 214, ${share.toFixed(3)})`;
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
    element.replaceChildren(this.root);
  }

  show(scene, place) {
    const focused = this.root.contains(document.activeElement) && document.activeElement.dataset.key;
    const sameGraph = String(this.scene?.graph.frame) === String(scene.graph.frame);
    const scrolled = [this.pane, this.grid].map((part) => [part?.scrollLeft, part?.scrollTop]);
    if (!sameGraph) this.zoom = 1;
    this.scene = scene;
    this.attention = unpack(scene.attention);
    this.held = scene.held && unpack(scene.held.shares);
    this.stop();
    this.readout = html("div", { class: "pc-readout", role: "status" });
    this.marks = { nodes: [], edges: [], tokens: [], cells: [], switches: [], changes: [] };
    // What a click can lengthen comes after what is clicked, so nothing moves under the pointer.
    this.root.replaceChildren(
      this.live ? "" : html("div", {}, html("b", {}, "Try: "), HINT),
      this.sliders(),
      html("div", { class: "pc-panels" }, this.graph(), this.overview()),
      this.summary(),
      this.key(),
      this.readout,
      scene.comparison ? this.comparison() : "",
      this.tokens(),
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
    const chips = off.map(([layer, head]) =>
      html(
        "button",
        { class: "pc-chip", title: "Switch it on again", onclick: () => this.toggle(layer, head) },
        `${partName(layer, head)} ×`,
      ),
    );
    return html(
      "div",
      { class: "pc-summary" },
      html("b", {}, `Model: ${model}. `),
      answer(this.scene),
      chips.length ? [html("b", { class: "pc-alert" }, " Switched off: "), chips] : "",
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
      return html("label", {}, name, input, value);
    });
    const zoom = html("input", { type: "range", min: 0.3, max: 3, step: 0.1, "aria-label": "Zoom" });
    zoom.value = this.zoom;
    zoom.dataset.key = "zoom";
    zoom.oninput = () => this.zoomTo(zoom.valueAsNumber);
    this.zoomSlider = zoom;
    const zooming = html("label", {}, "Zoom", zoom);
    return html("div", { class: "pc-sliders" }, rows, zooming, this.held && this.modes());
  }

  // For a model whose tokens hold sets of nodes.
  modes() {
    const option = (value, text) => html("option", { value }, text);
    const choose = () => this.move(this.place.with(3, this.mode.value === "knows" ? PATH : null));
    const list = { "aria-label": "Paint", "data-key": "mode", onchange: choose };
    this.mode = html("select", list, option("knows", "what a token knows"), option("reads", "attention"));
    const onclick = () => (this.timer ? this.stop() : this.play());
    this.player = html("button", { class: "pc-play", "data-key": "play", onclick }, "Play");
    return [html("label", {}, "Paint", this.mode), this.player];
  }

  play() {
    const last = this.scene.layers - 1;
    if (this.place[0] === last) this.move(this.place.with(0, 0));
    this.player.textContent = "Pause";
    this.timer = setInterval(() => {
      this.move(this.place.with(0, this.place[0] + 1));
      if (this.place[0] === last) this.stop();
    }, FRAME);
  }

  stop() {
    this.timer = clearInterval(this.timer);
    if (this.player) this.player.textContent = "Play";
  }

  zoomTo(zoom) {
    this.zoomSlider.value = this.zoom = zoom;
    this.pane.style.setProperty("--zoom", zoom);
    this.centre();
  }

  // A search is best watched whole, so a graph with sets painted on it shrinks to fit its pane.
  frame() {
    const { clientWidth, clientHeight, scrollWidth, scrollHeight } = this.pane;
    const fits = Math.floor((10 * this.zoom) * Math.min(clientWidth / scrollWidth, clientHeight / scrollHeight));
    this.zoomTo(this.knowing && fits ? Math.max(0.3, fits / 10) : this.zoom);
  }

  // Of a graph that is larger than its pane, show where the model stands.
  centre() {
    const node = this.marks.nodes[this.scene.steps[this.place[2]].node].element;
    const [at, pane] = [node, this.pane].map((element) => element.getBoundingClientRect());
    this.pane.scrollBy(at.x - pane.x - pane.width / 2, at.y - pane.y - pane.height / 2);
  }

  graph() {
    const { nodes, edges, frame } = this.scene.graph;
    const glows = svg("g");
    const drawn = [
      edges.map((edge, index) => this.edge(edge, index, glows)),
      nodes.map((node, index) => this.node(node, index, glows)),
    ];
    rove(this.marks.nodes.map((mark) => mark.element));
    this.caption = html("div", { class: "pc-caption" });
    const picture = svg("svg", { viewBox: frame.join(" "), role: "group" }, glows, drawn);
    picture.setAttribute("aria-label", "The graph");
    this.pane = html("div", { class: "pc-pane" }, picture);
    this.pane.style.setProperty("--zoom", this.zoom);
    const style = `--width: ${LEGIBLE * frame[2]}px; --height: ${LEGIBLE * frame[3]}px`;
    return html("div", { class: "pc-graph", style }, this.caption, this.pane);
  }

  edge({ name, kind, curve, arrow }, index, glows) {
    const d = `M${curve[0]} C${curve.slice(1).join(" ")}`;
    const whole = `${d} L${arrow[1]}`;
    const glow = glows.appendChild(svg("path", { class: "pc-glow", d: whole }));
    const element = svg(
      "g",
      { class: `pc-link pc-${kind}`, "data-edge": name },
      svg("path", { class: "pc-reach", d: whole }),
      svg("path", { class: "pc-line", d }),
      svg("polygon", { points: arrow.join(" ") }),
    );
    const listed = index < this.scene.graph.listed;
    const describe = () => {
      if (!listed) return `${name} is not an edge of this graph: ${MARKS[kind]}.`;
      if (this.knowing) return `Click to ${this.place[3] === index ? "go back to the path" : "keep this edge"}.`;
      return `Edge ${name} gets ${percent(this.shares[index])} of the attention.`;
    };
    const groups = listed ? [index] : [];
    if (listed) element.onclick = () => this.keep(index);
    this.marks.edges.push({ element, glow, groups });
    return this.pointable(element, groups, describe);
  }

  node({ key, name, role, x, y, width, height, lines }, index, glows) {
    const { fontSize, lineHeight, corner } = this.scene.graph;
    const box = { x: x - width / 2, y: y - height / 2, width, height, rx: corner };
    const glow = glows.appendChild(svg("rect", { class: "pc-glow", ...box }));
    const texts = lines.map((line, row) => {
      const at = { x, y: y + lineHeight * (row - (lines.length - 1) / 2) };
      // The box was measured in matplotlib's fonts, and the browser's may be wider.
      const size = Math.min(fontSize, (fontSize * (width - 4)) / textWidth(line, fontSize));
      return svg("text", { ...at, "font-size": size }, line);
    });
    const names = { "aria-label": `node ${name}`, "data-key": `node-${index}` };
    const kind = { class: `pc-node pc-${role}`, role: this.live ? "button" : "img" };
    const element = svg("g", { ...kind, ...names }, svg("rect", box), texts);
    if (this.live) {
      const choose = (event) => this.ask([event.shiftKey ? "start" : "goal", key]);
      element.onclick = choose;
      element.onkeydown = (event) => {
        if (!["Enter", " "].includes(event.key)) return;
        event.preventDefault();
        choose(event);
      };
    }
    const groups = range(this.scene.groups.length).filter((g) => this.scene.groups[g].node === index);
    const describe = () =>
      `Node ${name}` +
      (groups.length ? ` gets ${percent(this.total(groups))} as the goal or on the path.` : ".") +
      (this.knowing ? ` The token holds it at ${percent(this.marks.nodes[index].held)}.` : "") +
      (this.live ? " Click to make it the goal, or Shift-click for the start." : "");
    this.marks.nodes.push({ element, glow, groups });
    return this.pointable(element, groups, describe);
  }

  overview() {
    const { layers, heads, fewHeads, groups, graph } = this.scene;
    const label = (text) => html("span", { class: "pc-axis" }, text);
    const top = [label("head"), range(heads).map((head) => label(`${head}`))];
    const rows = range(layers).map((layer) => [
      label(`layer ${layer}`),
      range(heads).map((head) => this.cell(layer, head)),
      this.live && html("span", { class: "pc-cell pc-mlp" }, this.switch(layer, null)),
    ]);
    rove(this.marks.cells.map((cell) => cell.button), heads);
    if (this.live) rove(this.marks.switches, heads + 1);
    // A cell is wide enough for anything that it could name, so that no two are cut to one text.
    const names = groups.slice(0, graph.listed).map((group) => group.brief);
    names.push(...graph.nodes.map((node) => `path: ${node.brief}`));
    const text = fewHeads ? Math.max(...names.map((name) => textWidth(name, 11))) : 2;
    const width = Math.ceil(text) + (this.live ? 19 : 6);
    this.grid = html("div", { class: "pc-grid" }, top, this.live && label("MLP"), rows);
    const mlp = this.live ? "auto" : "";
    this.grid.style.gridTemplateColumns = `auto repeat(${heads}, minmax(${width}px, 1fr)) ${mlp}`;
    this.grid.classList.toggle("pc-dense", !fewHeads);
    const caption = fewHeads
      ? "The edge or node each head reads most. Click one."
      : "Each head's share for its main edge or node. Click one.";
    const style = `flex-basis: ${Math.max(310, 90 + heads * (width + 2))}px`;
    const heading = html("div", { class: "pc-caption" }, caption);
    return html("div", { class: "pc-overview", style }, heading, this.grid);
  }

  cell(layer, head) {
    const choose = () => this.move([layer, head, this.place[2]]);
    const button = html("button", { "data-key": `cell-${layer}-${head}`, onclick: choose });
    button.addEventListener("keyup", (event) => ARROWS[event.key] && choose());
    const element = html("span", { class: "pc-cell" }, this.live && this.switch(layer, head), button);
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
    const used = new Set(["here", ...nodes.map((n) => n.role), ...edges.map((e) => e.kind)]);
    const marks = Object.entries(MARKS)
      .filter(([kind]) => used.has(kind))
      .map(([kind, name]) => html("span", {}, html("i", { class: `pc-swatch pc-${kind}` }), name));
    const attention = scale("attention", "0", "100%", [purple(0), purple(1)]);
    const full = this.held && `${percent(this.scene.held.full)} or more`;
    const held = full && scale("how much of a node the token holds", "0", full, ["transparent", "var(--held)"]);
    return html("div", { class: "pc-key" }, html("span", { class: "pc-sets" }, held), attention, marks);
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
      html("div", { class: "pc-caption" }, text, " and the ", word("path"), " so far."),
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
    this.moved(this.place);
  }

  draw(place) {
    const { layers, heads, steps, graph, groups, mostRead, fewHeads } = this.scene;
    this.place = [layers, heads, steps.length].map((size, axis) => clamp(place[axis], size));
    this.place.push(this.held ? (place[3] ?? null) : null);
    this.knowing = this.place[3] !== null;
    this.root.classList.toggle("pc-knowing", this.knowing);
    if (this.held) this.mode.value = this.knowing ? "knows" : "reads";
    const [layer, head, position] = this.place;
    const step = steps[position];
    const here = graph.nodes[step.node].name;
    this.row = this.read(layer, head);
    this.shares = this.byGroup(this.row);

    this.inputs.forEach(({ input, value }, axis) => {
      input.value = this.place[axis];
      value.textContent = axis === 2 ? `${position}, at node ${here}` : this.place[axis];
    });
    const off = this.isOff(layer, head) ? " It is switched off." : "";
    this.caption.textContent = `What layer ${layer}, head ${head} reads at node ${here}.${off}`;
    for (const mark of [...this.marks.edges, ...this.marks.nodes]) {
      const share = this.knowing ? 0 : this.total(mark.groups);
      mark.glow.style.stroke = purple(share > 0.01 ? 0.12 + 0.7 * share : 0);
      mark.glow.style.strokeWidth = 6 + 12 * share;
    }
    this.marks.nodes.forEach(({ element }, node) => {
      element.classList.toggle("pc-here", node === step.node);
    });
    this.marks.tokens.forEach(({ element }, token) => {
      shade(element, this.row[token]);
      element.classList.toggle("pc-here", token === step.token);
      element.classList.toggle("pc-later", token > step.token);
    });
    for (const cell of this.marks.cells) {
      const group = (cell.groups[0] = mostRead[cell.layer][cell.head][position]);
      const most = group < 0 ? 0 : this.byGroup(this.read(cell.layer, cell.head))[group];
      const gift = group < 0 ? "no edge or node 1%" : `${percent(most)} to ${groups[group].name}`;
      const text = `Layer ${cell.layer}, head ${cell.head} gives ${gift}.`;
      const isOff = this.isOff(cell.layer, cell.head);
      shade(cell.element, isOff ? 0 : most);
      cell.button.textContent = !fewHeads ? "" : isOff ? "off" : (groups[group]?.brief ?? "");
      cell.button.setAttribute("aria-label", isOff ? `${text} It is switched off.` : text);
      cell.button.setAttribute("aria-pressed", cell.layer === layer && cell.head === head);
    }
    this.marks.changes.forEach((element, token) => {
      element.style.backgroundColor = signed(this.change(token));
    });
    this.point(null);
  }

  keep(token) {
    if (this.knowing) this.move(this.place.with(3, this.place[3] === token ? PATH : token));
  }

  // Fill each node by how much of it one token holds. The last block keeps no set of its own.
  paintKnowledge(token) {
    const { graph, steps, held, layers } = this.scene;
    const loop = Math.min(this.place[0], layers - 2);
    const row = token === PATH ? graph.listed + this.place[2] : token;
    const first = (loop * (graph.listed + steps.length) + row) * graph.nodes.length;
    this.marks.nodes.forEach((mark, node) => {
      mark.held = this.held[first + node];
      mark.element.style.setProperty("--strength", percent(Math.min(1, mark.held / held.full)));
    });
    const here = graph.nodes[steps[this.place[2]].node].name;
    const what = token === PATH ? `node ${here} holds because of the goal` : `edge ${graph.edges[token].name} holds`;
    this.caption.textContent = `What ${what}, after ${loop ? `loop ${loop}` : "the first block"}.`;
  }

  read(layer, head) {
    const { heads, steps, tokens } = this.scene;
    const first = ((layer * heads + head) * steps.length + this.place[2]) * tokens.length;
    return this.attention.subarray(first, first + tokens.length);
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

  // Pointing at something, with the mouse or the keyboard, lights up its counterparts.

  pointable(element, groups, describe) {
    const enter = () => this.point(groups, describe());
    const leave = () => this.point(null);
    const events = { onmouseenter: enter, onfocus: enter, onmouseleave: leave, onblur: leave };
    return fill(element, events, []);
  }

  point(groups, text = "") {
    const { edges, nodes, tokens } = this.marks;
    if (this.knowing) {
      const token = groups?.find((group) => group >= 0 && group < this.scene.graph.listed) ?? this.place[3];
      this.paintKnowledge(token);
      if (token !== PATH) groups = [token];
    }
    for (const mark of [...edges, ...nodes, ...tokens]) {
      mark.element.classList.toggle("pc-lit", mark.groups.some((group) => groups?.includes(group)));
    }
    const ranked = range(this.shares.length).sort((a, b) => this.shares[b] - this.shares[a]);
    const most = ranked
      .filter((group, rank) => !rank || (rank < 4 && this.shares[group] >= 0.05))
      .map((group) => `${this.scene.groups[group].name} (${percent(this.shares[group])})`);
    this.readout.textContent = text || `Most read: ${most.join(", ")}.`;
  }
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
    moved: (place) => {
      model.set("place", place);
      model.save_changes();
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
