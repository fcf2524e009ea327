// The rank flow as SVG. Whatever comes from a trace is set as text, never as markup.

import { HEAD, ROW } from "./flow_layout.js";

const MOST_LINES = 200;
const TONES = { delivered: "good", below_k: "warn", unknown: "plain", ignored: "plain" };
const FAMILY = getComputedStyle(document.body).fontFamily;
const ruler = document.createElement("canvas").getContext("2d");

export function svg(name, attributes = {}, parent = null, text = null) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  if (text !== null) element.textContent = text;
  parent?.append(element);
  return element;
}

export function score(value) {
  if (typeof value !== "number") return value ?? "no score";
  return Math.abs(value) >= 1e4 && Math.abs(value) < 1e9 ? value.toFixed(0) : String(Number(value.toPrecision(4)));
}

function measure(text, font) {
  ruler.font = `${font} ${FAMILY}`;
  return ruler.measureText(text).width;
}

// Ids often differ only at their ends, so they lose their middle.
function fitted(text, room, font, tail = 0) {
  const letters = [...text.slice(0, 400)];
  let shown = text;
  for (let keep = Math.min(letters.length, 60); keep > 1 && measure(shown, font) > room; keep--) {
    const end = Math.floor(keep * tail);
    shown = `${letters.slice(0, keep - end).join("")}…${end ? [...text].slice(-end).join("") : ""}`;
  }
  return shown;
}

export const middle = (card, row) => card.y + row.top + row.height / 2;

function curve(from, row, to, target) {
  const [x1, y1, x2, y2] = [from.x + from.width, middle(from, row).toFixed(1), to.x, middle(to, target).toFixed(1)];
  const half = ((x1 + x2) / 2).toFixed(1);
  return `M${x1.toFixed(1)} ${y1}C${half} ${y1} ${half} ${y2} ${x2.toFixed(1)} ${y2}`;
}

function* edges(plan) {
  for (const to of plan.cards.values()) for (const name of to.list.sources) yield [plan.cards.get(name), to];
}

// One document's whole path: its curves between the lists, and its thin rows within them.
export function path(plan, matches) {
  const parts = [];
  for (const [from, to] of edges(plan)) {
    for (const row of from.rows) {
      if (!row.out && matches(row.id) && plan.next(to, row.id)) parts.push(curve(from, row, to, plan.next(to, row.id)));
    }
  }
  return parts.join("");
}

export function draw(flow, plan) {
  const root = svg("svg", { width: plan.width + 4, height: plan.height + 4, "aria-hidden": "true" });
  root.setAttribute("viewBox", `-2 -2 ${plan.width + 4} ${plan.height + 4}`);
  const final = flow.lists.find((list) => list.final);
  const top = new Set((final.ids ?? []).slice(0, flow.k));
  const tone = (id) => {
    const cause = flow.causes.get(plan.key(id));
    return cause ? (TONES[cause] ?? "bad") : plan.chosen(id) ? "accent" : "";
  };

  const lines = svg("g", { class: "lines" }, root);
  const strong = svg("g", { class: "lines" }, root);
  for (const [from, to] of edges(plan)) {
    const rows = from.rows.filter((row) => !row.out && plan.next(to, row.id));
    // More lines than this would merge into a block, and hide the ones that matter.
    const stride = Math.ceil(rows.length / MOST_LINES);
    const groups = new Map([["falls", []], ["passes", []], ["kept", []]]);
    rows.forEach((row, at) => {
      const target = plan.next(to, row.id);
      let kind = target.out ? "falls" : top.has(target.id) ? "kept" : "passes";
      if (plan.marked(row.id)) kind = `marked ${tone(row.id)} ${plan.chosen(row.id) ? "chosen" : ""}`;
      else if (kind !== "kept" && !row.full && at % stride) return;
      if (!groups.has(kind)) groups.set(kind, []);
      groups.get(kind).push(curve(from, row, to, target));
    });
    for (const [kind, curves] of groups) {
      if (!curves.length) continue;
      const crowd = curves.length > 100 ? "packed" : curves.length > (kind.startsWith("marked") ? 6 : 50) ? "many" : "";
      const guessed = to.list.kind === "untraced" || to.list.ambiguous ? "guessed" : "";
      svg("path", { class: `${kind} ${crowd} ${guessed}`, d: curves.join("") }, kind.startsWith("marked") ? strong : lines);
    }
  }
  for (const card of plan.cards.values()) drawCard(svg("g", {}, root), card, flow, plan, tone, top);
  return root;
}

function drawCard(group, card, flow, plan, tone, top) {
  const { list, width, height } = card;
  const state = list.error !== null ? "failed" : list.kind === "untraced" ? "untraced" : list.final ? "final" : "";
  group.setAttribute("class", `list ${state}`);
  group.setAttribute("transform", `translate(${card.x.toFixed(1)} ${card.y.toFixed(1)})`);
  group.dataset.list = list.label;
  svg("rect", { class: "sheet", width, height, rx: 8 }, group);
  const name = list.kind === "untraced" ? "untraced code" : heading(list.label, flow, width - 16);
  const head = svg("g", {}, group);
  svg("title", {}, head, list.label);
  const long = measure(name, "600 13px") > width - 20;
  svg("text", { class: long ? "name long" : "name", x: 10, y: 19 }, head, name);
  svg("text", { class: "kind", x: 10, y: 35 }, head, fitted(subtitle(list), width - 16, "11px"));
  svg("path", { class: "rule", d: `M0 ${HEAD}h${width}` }, group);
  if (card.divider !== null) {
    const corner = `v${height - card.divider - 8}q0 8 -8 8H8q-8 0 -8 -8z`;
    svg("path", { class: "tray", d: `M0 ${card.divider}h${width}${corner}` }, group);
    svg("path", { class: "cut", d: `M0 ${card.divider}h${width}` }, group);
    const dropped = list.dropped ?? list.below.length;
    const text = dropped ? `${list.below.length ? "cut" : "dropped"} ${dropped.toLocaleString("en")}` : "went in";
    svg("text", { class: "caption", x: 10, y: card.divider + 15 }, group, text);
  }
  for (const note of card.notes) {
    svg("text", { class: `note ${note.tone}`, x: 10, y: note.top + 14 }, group, fitted(note.text, width - 16, "italic 11px"));
  }
  drawThinRows(group, card, plan, tone, top);

  const full = card.rows.filter((row) => row.full);
  const digits = Math.max(2, ...full.map((row) => String(row.rank ?? "").length));
  const indent = 13 + digits * 6.4;
  const widest = (text) => Math.max(0, ...full.map((row) => measure(text(row), "11px")));
  const scores = full.some((row) => row.score !== null) ? widest((row) => score(row.score)) + 8 : 0;
  const scored = scores > 0 && indent + widest((row) => row.id) + scores + 18 <= width;
  for (const row of full) {
    const kind = [tone(row.id), row.out && "out", plan.chosen(row.id) && "chosen", top.has(row.id) && "kept"];
    const line = svg("g", { class: `row ${kind.filter(Boolean).join(" ")}` }, group);
    line.dataset.id = row.id;
    const y = row.top + 13.5;
    const sign = glyph(row, list, flow, plan);
    const font = tone(row.id) ? "600 11px" : "11px";
    if (tone(row.id)) svg("rect", { x: 0.5, y: row.top + 0.5, width: width - 1, height: ROW - 1, rx: 3 }, line);
    svg("text", { class: "rank", x: indent - 6, y }, line, row.rank ?? "");
    const room = width - indent - (scored ? scores : 0) - (sign === "•" ? 14 : sign ? 18 : 6);
    svg("text", { x: indent, y }, line, fitted(row.id, room, font, 0.6));
    if (scored) svg("text", { class: "score", x: width - 8, y }, line, row.score === null ? "–" : score(row.score));
    if (sign) svg("text", { class: "sign", x: width - 6 - (scored ? scores : 0), y }, line, sign);
  }
  svg("rect", { class: "frame", width, height, rx: 8 }, group);
}

function heading(label, flow, room) {
  const cut = (text) => fitted(text, room, "600 11px", 0.5);
  const shown = cut(label);
  const twin = shown !== label && flow.lists.some((other) => other.label !== label && cut(other.label) === shown);
  return twin ? flow.short_labels.get(label) : shown;
}

function drawThinRows(group, card, plan, tone, top) {
  const ticks = new Map();
  let last = -Infinity;
  for (const row of card.rows) {
    if (row.full) continue;
    const y = row.top + row.height / 2;
    const kind = tone(row.id) || (top.has(row.id) && !row.out ? "kept" : "");
    // Closer than this, ticks would merge into a block.
    if (!kind && y - last < 2.9) continue;
    last = y;
    ticks.set(kind, `${ticks.get(kind) ?? ""}M${kind ? 0 : 10} ${y.toFixed(1)}H${card.width - (kind ? 0 : 10)}`);
  }
  for (const [kind, d] of ticks) svg("path", { class: `ticks ${kind}`, d }, group);
}

function subtitle(list) {
  if (list.error !== null) return `${list.kind} · failed`;
  if (list.kind === "untraced") return list.label.replace("untraced code ", "");
  const size = list.ids === null ? "?" : (list.ids.length + list.omitted).toLocaleString("en") + (list.unfinished ? "+" : "");
  const unscored = list.ids?.length && !list.scores ? " · no scores" : "";
  return `${list.final ? "delivered" : list.kind} · ${size}${unscored}`;
}

function glyph(row, list, flow, plan) {
  const key = plan.key(row.id);
  if (!plan.marked(row.id)) return "";
  if (row.out) return list.dropped !== null || row.rank !== null || list.lost.includes(key) ? "✕" : "?";
  if (!flow.causes.has(key)) return "";
  if (list.final) return { delivered: "✓", below_k: "↓" }[flow.causes.get(key)] ?? "";
  return list.recovered.includes(key) ? "↺" : "•";
}
