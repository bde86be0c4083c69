"use strict";
// Every string reaches the page as a text node, and none is parsed as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const inspector = document.getElementById("inspector");
const ROW = 28, GUTTER = 130, ROWS_SHOWN = 10, GRAPH_ROWS_SHOWN = 400;
const SIDES = ["forward", "backward", "update", "other"];
let program, light = () => {};

// Building blocks

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (kind, ...children) => html("span", {class: kind}, children);
const sum = (items, of) => items.reduce((total, each) => total + (of(each) || 0), 0);
const largest = (items, of) => items.reduce((most, each) => Math.max(most, of(each) || 0), 0);
const counted = (count, word) => `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;
const rounded = value => value >= 100 ? value.toFixed(0) : value >= 10 ? value.toFixed(1) : value.toFixed(2);
const percent = share => `${(100 * share).toFixed(share < 0.095 ? 1 : 0)}%`;

function scaled(value, step, units) {
  let unit = 0;
  while (value >= step - 0.5 && unit < units.length - 1) [value, unit] = [value / step, unit + 1];
  return `${unit ? rounded(value) : Math.round(value)} ${units[unit]}`;
}
const bytes = count => scaled(count, 1024, ["B", "KiB", "MiB", "GiB"]);
const time = seconds => scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const work = flops => scaled(flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);

function groupedBy(items, key) {
  const groups = new Map();
  for (const each of items) (groups.get(key(each)) ?? groups.set(key(each), []).get(key(each))).push(each);
  return [...groups.values()];
}

function pickable(pick) {
  return {tabindex: 0, onclick: pick, onkeydown: event => event.key === "Enter" && pick()};
}

// A column is a heading and a class. A row is its cells, and perhaps what a click does.
function table(columns, items, row, shown = ROWS_SHOWN) {
  const line = item => {
    const {cells, pick} = row(item);
    return html("tr", pick ? {class: "pickable", ...pickable(pick)} : {},
      cells.map((cell, n) => html("td", {class: columns[n][1]}, cell)));
  };
  const body = html("tbody", {}, items.slice(0, shown).map(line));
  const showAll = () => { fill(body, {}, items.slice(shown).map(line)); more.remove(); };
  const more = items.length > shown && html("button", {class: "more", onclick: showAll}, `Show all ${items.length}`);
  const head = html("tr", {}, columns.map(([title, kind]) => html("th", {class: kind}, title)));
  return [html("table", {}, html("thead", {}, head), body), more];
}

function tabs(titles, show) {
  const choose = chosen => {
    buttons.forEach((each, n) => each.setAttribute("aria-pressed", n === chosen));
    show(chosen);
  };
  const buttons = titles.map((title, n) => html("button", {onclick: () => choose(n)}, title));
  choose(0);
  return html("div", {class: "tabs"}, buttons);
}

const tile = (value, label, kind = "") => html("div", {class: `tile ${kind}`}, html("b", {}, value), span("", label));
const section = (title, note, ...children) => html("section", {}, html("h2", {}, title), html("p", {}, note), children);
const legend = sides => SIDES.filter(each => sides.includes(each)).map(each => span("legend", span(`dot ${each}`), each));
const bar = parts => span("bar", parts.map(([side, share]) => html("span", {class: side, style: `width:${100 * share}%`})));

// Sources

const lineOf = source => program.sources[source]?.[0] ?? null;
const nameOf = source => program.sources[source]?.[1] ?? "";
const codeLine = (line, text) =>
  line && html("code", {title: `${line}\n${text}`}, span("place", line.replace(/.*[/\\]/, "")), text);
const quote = source => codeLine(lineOf(source), program.lines[lineOf(source)]);
// Ops with no line, such as an ONNX model's or the optimizer's, are grouped by their kind.
const placeOf = source => lineOf(source) ?? program.sources[source]?.[2] ?? "(no source)";
const place = source => quote(source) ?? html("code", {}, placeOf(source));

function sideOf(source) {
  const name = nameOf(source);
  if (/\/(update|accumulate|exchange)$|^clip_grad_norm$/.test(name)) return "update";
  return name.endsWith(".backward") ? "backward" : program.sources[source] ? "forward" : "other";
}

// One name for several, with a star for each part in which they differ. A long one loses its start, not its end.
function merged(sources) {
  const names = [...new Set(sources.map(each => nameOf(each).replace(/\.backward$/, "")))];
  const parts = names.map(each => each.split(/([./#])/)), [first] = parts;
  const isShared = n => parts.every(each => each.at(n) === first.at(n));
  const start = first.findIndex((_, n) => !isShared(n)), end = first.findLastIndex((_, n) => !isShared(n - first.length));
  const shown = parts.every(each => each.length === first.length) ? first.map((part, n) => isShared(n) ? part : "*")
    : [...first.slice(0, start < 0 ? Infinity : start), "*", ...first.slice(Math.max(start, end) + 1)];
  return html("div", {class: "name clipped soft", title: names.slice(0, 24).join("\n")}, html("bdi", {}, shown.join("")));
}
const mainOf = node => node.sources[0];

// Sections

const isTimed = each => each.nodes.some(node => node.seconds);
const kernelsOf = each => each.nodes.filter(node => node.kind === "kernel");
const isOnHost = node => node.kind === "host";
const secondsOf = nodes => sum(nodes, node => node.seconds);
// With no times, a byte counts as ten operations, which is roughly how processors are balanced.
const weightOf = nodes => sum(nodes, node => program.isTimed ? node.seconds : Math.max(node.flops, 10 * node.bytes));
const heaviestFirst = groups => groups.sort((a, b) => weightOf(b) - weightOf(a));
const shareOf = nodes => weightOf(nodes) / (program.weight || 1);
const sideBar = (nodes, whole) =>
  bar(SIDES.map(side => [side, weightOf(nodes.filter(each => sideOf(mainOf(each)) === side)) / (whole || 1)]));
const rate = (nodes, key) => sum(nodes, each => each[key]) ? rounded(sum(nodes, each => each[key]) / secondsOf(nodes) / 1e9) : "";
const ofLimit = nodes => percent(sum(nodes, each => each.best) / secondsOf(nodes));

function summary() {
  const {programs, remarks} = data, kernels = programs.flatMap(kernelsOf);
  const roomiest = programs.map(each => each.memory).sort((a, b) => b.arena - a.arena)[0] ?? {arena: 0, lowerBound: 0};
  const count = kind => remarks.filter(each => each.kind === kind).length;
  const tiles = html("div", {class: "tiles"},
    programs.some(isTimed) ? tile(time(secondsOf(programs.flatMap(each => each.nodes))), `${programs.length > 1 ? `in ${programs.length} programs` : "a call"}; kernels at ${ofLimit(kernels)} of the limit`) : tile("–", "not timed"),
    tile(kernels.length, `kernels, ${new Set(kernels.map(each => each.name)).size} distinct`),
    tile(bytes(roomiest.arena), `arena, ${bytes(roomiest.lowerBound)} live`),
    tile(time(sum(programs.flatMap(each => each.timings), each => each[1])), "in the passes"),
    tile(count("fallback"), "fallbacks", count("fallback") ? "warning" : ""),
    tile(`${count("graph break")} · ${count("recompile")}`, "graph breaks · recompiles",
      count("graph break") + count("recompile") ? "warning" : ""));
  const columns = [["Kind", "narrow"], ["What, and why", "wrapped"], ["Where", "clipped wide"]];
  return [tiles, remarks.length > 0 && section("Fallbacks and recompiles", "What PyTorch ran in place of generated code, what cut the graph, and what compiled it again.",
    table(columns, remarks, each => ({
      cells: [span("warning clipped", each.kind), `${each.what}: ${each.why}`, codeLine(each.source, each.text)],
    }), 20))];
}

function linesSection() {
  const groups = heaviestFirst(groupedBy(program.nodes.filter(each => each.kind !== "control"), each => placeOf(mainOf(each))));
  const note = program.isTimed ? "A kernel's time goes to the line of its largest op, and a gradient's to its forward line."
    : "Shares are estimated from arithmetic and bytes. For times, make some calls inside graphkiln.profile().";
  const columns = [["Line", "clipped wide"], ["Ops", "clipped"], ["Time", "number"], ["Share", "number"], ["", "number"]];
  return section("Lines", [note, legend(kernelsOf(program).map(each => sideOf(mainOf(each))))], table(columns, groups, nodes => ({
    cells: [[nodes.some(isOnHost) && span("badge", "host"), place(mainOf(nodes[0]))], merged(nodes.map(mainOf)), program.isTimed ? time(secondsOf(nodes)) : "–",
      percent(shareOf(nodes)), sideBar(nodes, weightOf(groups[0]))],
    pick: () => inspect(heaviestFirst(groupedBy(nodes, each => each.name))[0]),
  })));
}

function kernelsSection() {
  const groups = heaviestFirst(groupedBy(kernelsOf(program), each => each.name));
  const titles = program.isTimed ? ["Time", "GFLOP/s", "GB/s", "Of limit"] : ["Arithmetic", "Moved"];
  const figures = nodes => !program.isTimed ? [work(sum(nodes, x => x.flops)), bytes(sum(nodes, x => x.bytes))]
    : secondsOf(nodes) ? [time(secondsOf(nodes)), rate(nodes, "flops"), rate(nodes, "bytes"), ofLimit(nodes)] : ["not run", "", "", ""];
  const columns = [["Computes", "clipped"], ["Line", "clipped"], ...["Calls", ...titles, ""].map(each => [each, "number"])];
  const note = "Equal kernels are one row. Click any for its lines and code. " +
    (program.isTimed ? "The limit is the tighter of this machine's arithmetic and memory, which cached data or skipped zeros can pass." : "");
  return section("Kernels", note, table(columns, groups, nodes => ({
    cells: [nodes[0].title, place(mainOf(nodes[0])), nodes.length, ...figures(nodes), sideBar(nodes, weightOf(groups[0]))],
    pick: () => inspect(nodes),
  })));
}

function graphSection() {
  const opened = new Set(), holder = html("div", {});
  let limit = GRAPH_ROWS_SHOWN;

  function draw() {
    const rows = [], rowOf = new Map(), range = count => [...Array(count).keys()];
    const addRow = nodes => {
      nodes.forEach(each => rowOf.set(each, rows.length));
      rows.push({nodes, element: nodeRow(nodes)});
      return rows.at(-1).element;
    };
    const blocks = [];
    for (const [start, period, times] of program.stretches) {
      if (rows.length >= limit) break;
      const all = program.nodes.slice(start, start + period * times), isOpen = opened.has(start);
      if (times === 1) { blocks.push(addRow(all)); continue; }
      rows.push(null);
      const members = isOpen ? all.map(each => [each]) : range(period).map(n => range(times).map(k => all[n + k * period]));
      const toggle = () => { opened[isOpen ? "delete" : "add"](start); draw(); };
      const heading = html("button", {class: "heading", "aria-expanded": isOpen, onclick: toggle},
        `${isOpen ? "▾" : "▸"} ${period > 1 ? `${period} steps, repeated` : "Repeated"} ${times} times`, span("", program.isTimed && time(secondsOf(all))));
      blocks.push(html("div", {class: "fold"}, heading, members.map(addRow)));
    }
    const edges = new Map(), x = GUTTER - 10, y = row => (row + 0.5) * ROW;
    for (const [node, to] of rowOf) {
      for (const from of node.after.map(each => rowOf.get(program.nodes[each]))) {
        if (from === to || from === undefined || edges.has(`${from} ${to}`)) continue;
        const bend = x - Math.min(1.3 * x, 4 + 22 * Math.log2(1 + Math.abs(to - from)));
        edges.set(`${from} ${to}`, {from, to, path: svg("path", {d: `M${x} ${y(from)}C${bend} ${y(from)} ${bend} ${y(to)} ${x} ${y(to)}`})});
      }
    }
    const dots = rows.map((row, n) => row && svg("circle", {cx: x, cy: y(n), r: 4, class: sideOf(mainOf(row.nodes[0]))}));
    const arcs = svg("svg", {width: GUTTER, height: rows.length * ROW}, [...edges.values()].map(each => each.path), dots);
    const more = rowOf.size < program.nodes.length &&
      html("button", {class: "more", onclick: () => { limit = Infinity; draw(); }}, "Show the rest");
    holder.replaceChildren(html("div", {}, html("div", {class: "graph"}, arcs, blocks), more));
    light = nodes => {
      const lit = new Set(nodes.map(each => rowOf.get(each)));
      rows.forEach((row, n) => row?.element.classList.toggle("picked", lit.has(n)));
      edges.forEach(({from, to, path}) => path.classList.toggle("lit", lit.has(from) || lit.has(to)));
    };
  }

  function nodeRow(nodes) {
    const [node] = nodes, result = [...node.writes].sort((a, b) => b[2] - a[2])[0];
    return html("div", {class: "node pickable", ...pickable(() => inspect(nodes))},
      span("clipped", isOnHost(node) && span("badge", "host"), node.title),
      merged(nodes.map(mainOf)), html("code", {class: "clipped soft"}, result?.[1] ?? (node.kind === "kernel" && "a check")),
      span("number", secondsOf(nodes) > 0 && time(secondsOf(nodes))), sideBar(nodes, heaviest));
  }

  const heaviest = largest(groupedBy(program.nodes, each => each.name), weightOf);
  draw();
  return section("Graph", "The fused graph in the order in which it runs. An arc is a value that one kernel hands to another. Repeated layers are folded.", holder);
}

function memorySection() {
  const {memory} = program, [width, height, left, top, bottom] = [1180, 380, 70, 22, 24];
  const x = phase => left + (width - left) * phase / memory.phases;
  const y = offset => height - bottom - (height - top - bottom) * offset / (memory.arena || 1);
  const isOwner = each => each.bytes && each.first <= memory.peak && memory.peak <= each.last;
  const pick = each => each.node !== null && inspect([program.nodes[each.node]]);
  const rectangle = each => svg("rect", {
    x: x(each.first), y: y(each.offset + each.bytes), width: x(each.last + 1) - x(each.first),
    height: y(0) - y(each.bytes), class: `${sideOf(each.source)} ${isOwner(each) ? "owner" : ""}`, onclick: () => pick(each),
  }, svg("title", {}, `${nameOf(each.source)}\n${each.type}, ${bytes(each.bytes)}\n${lineOf(each.source) ?? ""}`));
  const peak = x(memory.peak + 0.5);
  const plan = svg("svg", {class: "plan", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The memory plan"},
    [0, 0.25, 0.5, 0.75, 1].map(share => share * memory.arena).map(offset => [
      svg("line", {x1: left, x2: width, y1: y(offset), y2: y(offset)}),
      svg("text", {x: left - 8, y: y(offset) + 4, "text-anchor": "end"}, bytes(offset))]),
    memory.buffers.map(rectangle),
    svg("line", {class: "peak", x1: peak, x2: peak, y1: top - 4, y2: y(0)}),
    svg("text", {class: "peak", x: Math.min(Math.max(peak, 130), width - 60), y: top - 9, "text-anchor": "middle"}, `peak: ${bytes(memory.lowerBound)}`),
    svg("text", {x: left, y: height - 6}, "start of the call"), svg("text", {x: width, y: height - 6, "text-anchor": "end"}, "end"));
  const sizeOf = buffers => sum(buffers, each => each.bytes);
  const owners = (title, buffers) => {
    const groups = groupedBy(buffers, each => placeOf(each.source) + sideOf(each.source)).sort((a, b) => sizeOf(b) - sizeOf(a));
    groups.forEach(group => group.sort((a, b) => b.bytes - a.bytes));
    const columns = [["Line", "clipped wide"], ["Ops", "clipped"], ["Largest", "number"], ["Count", "number"], ["Bytes", "number"], ["", "number"]];
    return buffers.length > 0 && [html("h3", {}, title), table(columns, groups, group => ({
      cells: [place(group[0].source), merged(group.map(each => each.source)), html("code", {}, group[0].type),
        group.length, bytes(sizeOf(group)), bar([[sideOf(group[0].source), sizeOf(group) / (sizeOf(groups[0]) || 1)]])],
      pick: () => pick(group[0]),
    }), 6)];
  };
  const note = `Each box is a buffer, as time against its offset in the arena of ${bytes(memory.arena)}. Beside the arena lie ` +
    `${bytes(memory.scratch)} of scratch, ${bytes(memory.parameters)} of inputs, weights and state, and ${bytes(sizeOf(memory.outputs))} of outputs.`;
  return section("Memory", [note, legend(memory.buffers.map(each => sideOf(each.source)))], memory.arena > 0 && plan,
    owners("Live at the peak", memory.buffers.filter(isOwner)), 
    sizeOf(memory.outputs) > memory.arena / 100 && owners("Outputs, with what is saved for a backward pass", memory.outputs));
}

function scalingSection() {
  const kernels = kernelsOf(program).filter(node => node.scaled && node.seconds), counts = program.threadCounts;
  if (!kernels.length) return [];
  const seconds = (nodes, n) => sum(nodes, node => node.scaled[n][0]);
  const busy = (nodes, n) => sum(nodes, node => node.scaled[n][0] * node.scaled[n][1]) / seconds(nodes, n);
  const idle = (nodes, n) => seconds(nodes, n) * (1 - busy(nodes, n) / counts[n]);
  const pane = html("div", {});
  const showIdlest = n => {
    const groups = groupedBy(kernels, node => node.name).sort((a, b) => idle(b, n) - idle(a, n));
    const columns = [["Kernel", "clipped"], ["Line", "clipped wide"], ["Calls", "number"], ["Time", "number"],
      ["Busy cores", "number"], ["Idle share", "number"]];
    pane.replaceChildren(html("div", {}, table(columns, groups, group => ({
      cells: [group[0].title, place(mainOf(group[0])), group.length, time(seconds(group, n)), rounded(busy(group, n)),
        percent(idle(group, n) / seconds(kernels, n))],
      pick: () => inspect(group),
    }), 6)));
  };
  const tiles = counts.map((count, n) =>
    tile(time(seconds(kernels, n)), `${counted(count, "core")}, ${(seconds(kernels, 0) / seconds(kernels, n)).toFixed(1)}x`));
  const note = "Modelled, not measured: the kernels' times are replayed on cores like this machine's, with memory that keeps up. " +
    "The kernels that leave the most time idle come first.";
  return [section("Scaling", note, html("div", {class: "tiles"}, tiles),
    tabs(counts.slice(1).reverse().map(count => counted(count, "core")), n => showIdlest(counts.length - 1 - n)), pane)];
}

function passesSection() {
  const stages = groupedBy(program.timings, each => each[0]).map(same => [same[0][0], sum(same, each => each[1])]);
  const note = `For ${program.target}, after the graph was captured. ` +
    (program.wasCached ? "This process found the program in the disk cache, so these are the times of the compilation that put it there." : "");
  return section("Passes", note, table([["Stage", ""], ["Time", "number"], ["", "number"]], stages, ([name, seconds]) => ({
    cells: [html("code", {}, name), time(seconds), bar([["other", seconds / largest(stages, each => each[1])]])],
  }), Infinity));
}

// The details of one kernel

async function unpacked(text) {
  const packed = new Blob([Uint8Array.from(atob(text), each => each.charCodeAt(0))]);
  return new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function inspect(nodes) {
  const [node] = nodes, code = program.codes[node.name], pane = html("div", {});
  const showCode = n => {
    const text = html("pre", {tabindex: 0});
    pane.replaceChildren(text);
    unpacked(Object.values(code)[n]).then(found => text.append(found));
  };
  const sources = groupedBy(nodes.flatMap(each => each.sources), placeOf).map(same =>
    html("div", {class: "source"}, html("div", {}, place(same[0])), merged(same)));
  const values = (title, list) => list.length > 0 && [html("h3", {}, title),
    table([["Place", "clipped"], ["Type", "number"], ["Bytes", "number"]], list, ([where, type, count]) =>
      ({cells: [html("code", {title: where}, where), html("code", {}, type), bytes(count)]}), 6)];
  const figures = secondsOf(nodes) > 0 ? [
    tile(time(secondsOf(nodes) / nodes.length), "each"), tile(percent(shareOf(nodes)), "of the time"),
    rate(nodes, "flops") && tile(rate(nodes, "flops"), "GFLOP/s"), code && tile(ofLimit(nodes), "of the limit"),
  ] : code && [tile(work(node.flops), "in products"), tile(bytes(node.bytes), "moved")];
  inspector.replaceChildren(html("div", {},
    html("button", {class: "close", onclick: closeInspector}, "Close"), html("h2", {}, node.title),
    html("p", {class: "source"}, html("code", {}, node.name), ` · ${counted(nodes.length, "call")}`),
    html("div", {class: "tiles"}, figures), sources.length > 0 && html("h3", {}, "Lines"), sources,
    values("Reads", node.reads), values("Writes", node.writes), code && tabs(Object.keys(code), showCode), pane));
  inspector.hidden = false;
  inspector.scrollTop = 0;
  light(nodes);
}

function closeInspector() {
  inspector.hidden = true;
  light([]);
}

function showProgram(number) {
  closeInspector();
  program = data.programs[number];
  program.isTimed = isTimed(program);
  program.weight = weightOf(program.nodes);
  document.getElementById("program").replaceChildren(linesSection(), kernelsSection(), ...scalingSection(),
    memorySection(), graphSection(), passesSection());
  const link = each => html("button", {onclick: () => each.scrollIntoView()}, each.firstChild.textContent);
  document.getElementById("sections").replaceChildren(...[...document.querySelectorAll("section")].map(link));
}

function titleOf(each, number) {
  const side = each.sources.some(source => source[1]?.endsWith(".backward")) ? " (backward)" : "";
  return `Program ${number + 1}${side}: ${isTimed(each) ? time(secondsOf(each.nodes)) : counted(kernelsOf(each).length, "kernel")}`;
}

const overview = fill(document.getElementById("summary"), {}, summary());
if (data.programs.length > 1) overview.append(tabs(data.programs.map(titleOf), showProgram));
else if (data.programs.length) showProgram(0);
else overview.append(section("Nothing has been compiled", "Make a call, and then ask for the report again."));
document.onkeydown = event => event.key === "Escape" && closeInspector();
