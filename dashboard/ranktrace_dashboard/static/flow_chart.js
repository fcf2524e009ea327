// The rank flow's behaviour: resizing, hovering, and choosing a candidate by pointer or keyboard.

import { draw, path, score, svg } from "./flow_drawing.js";
import { layout } from "./flow_layout.js";

function html(name, parent, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(name), { textContent: text, className }));
}

function flowIn(element) {
  const flow = JSON.parse(element.querySelector("script").textContent);
  // An id may be any text, `constructor` included.
  for (const name of ["grades", "causes", "aliases", "parents", "texts", "further", "short_labels"]) {
    flow[name] = new Map(Object.entries(flow[name]));
  }
  return flow;
}

export class FlowChart {
  constructor(element, onChoose) {
    Object.assign(this, { element, flow: flowIn(element), selected: element.dataset.selected ?? null, cursor: null });
    this.tip = html("div", document.body, "", "tip");
    Object.assign(this.tip, { hidden: true, role: "status" });
    this.render();
    new ResizeObserver(() => this.available !== this.room() && requestAnimationFrame(() => this.render())).observe(element);
    element.addEventListener("pointermove", (event) => this.point(this.at(event)));
    element.addEventListener("click", (event) => this.at(event) && onChoose(this.at(event).row.id));
    for (const name of ["pointerleave", "blur"]) element.addEventListener(name, () => this.point(null));
    addEventListener("scroll", () => this.cursor && this.placeTip(this.cursor), true);
    element.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && this.cursor) onChoose(this.cursor.row.id);
      else if (event.key === "Escape") this.point(null);
      else if (event.key.startsWith("Arrow")) this.move(event.key.slice(5));
      else return;
      event.preventDefault();
    });
  }

  ids() {
    const { causes, aliases, parents, lists } = this.flow;
    const documents = [...causes.keys(), ...aliases.values(), ...parents.values()];
    return new Set([...documents, ...lists.flatMap((list) => list.ids ?? [])]);
  }

  room() {
    return this.element.clientWidth - 36;
  }

  load(element) {
    this.flow = flowIn(element);
    this.render();
  }

  select(id) {
    this.selected = id;
    this.render();
  }

  render() {
    this.available = this.room();
    this.plan = layout(this.flow, this.available, this.selected);
    this.root = draw(this.flow, this.plan);
    this.overlay = svg("g", { class: "hover" }, this.root);
    this.element.replaceChildren(this.root);
    const card = this.cursor && this.plan.cards.get(this.cursor.card.list.name);
    const row = card?.first.get(this.cursor.row.id);
    this.point(row ? { card, row } : null);
  }

  at(event) {
    const box = this.root.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left - 2, event.clientY - box.top - 2];
    for (const card of this.plan.cards.values()) {
      if (x < card.x || x > card.x + card.width || y < card.y || y > card.y + card.height) continue;
      const row = card.rows.find((each) => y >= card.y + each.top && y < card.y + each.top + each.height);
      return row ? { card, row } : null;
    }
    return null;
  }

  move(direction) {
    const cards = [...this.plan.cards.values()].filter((card) => card.rows.length);
    cards.sort((a, b) => a.x - b.x || a.y - b.y);
    if (!cards.length) return;
    let { card, row } = this.cursor ?? {};
    if (!card) {
      card = cards.find((each) => each.first.has(this.selected)) ?? cards[0];
      row = card.first.get(this.selected) ?? card.rows[0];
    } else if (direction === "Up" || direction === "Down") {
      const places = cards.flatMap((card) => card.rows.map((row) => ({ card, row })));
      const at = places.findIndex((place) => place.row === row);
      ({ card, row } = places[at + (direction === "Up" ? -1 : 1)] ?? this.cursor);
    } else {
      const at = cards.indexOf(card);
      const ahead = direction === "Left" ? cards.slice(0, at).reverse() : cards.slice(at + 1);
      const places = ahead.map((card) => ({ card, row: this.sameDocument(card, row.id) }));
      ({ card, row } = places.find((place) => place.row) ?? this.cursor);
    }
    this.point({ card, row });
    this.overlay.querySelector(".here").scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  // Its row in another list: its own, its document's, or a chunk's.
  sameDocument(card, id) {
    const { next, chosen } = this.plan;
    return next(card, id) ?? card.rows.find((row) => this.flow.parents.get(row.id) === id || (chosen(id) && chosen(row.id)));
  }

  point(cursor) {
    if (cursor && cursor.row === this.cursor?.row) return;
    this.cursor = cursor;
    this.overlay.replaceChildren();
    this.tip.hidden = !cursor;
    this.element.classList.toggle("pointing", Boolean(cursor));
    if (!cursor) return;
    const { id } = cursor.row;
    svg("path", { d: path(this.plan, (other) => other === id) }, this.overlay);
    const grade = this.flow.grades.get(this.plan.key(id));
    this.tip.replaceChildren();
    html("b", this.tip, id);
    html("span", this.tip, grade === undefined ? "unjudged" : grade > 0 ? "relevant" : "not relevant", "faint");
    if (this.flow.texts.has(id)) html("p", this.tip, this.flow.texts.get(id));
    const table = html("table", this.tip);
    for (const card of this.plan.cards.values()) {
      for (const row of card.rows.filter((each) => each.id === id)) {
        const [y, height] = row.full ? [row.top, row.height] : [row.top + row.height / 2 - 1, 2];
        const box = { x: card.x, y: card.y + y, width: card.width, height, rx: 3 };
        svg("rect", { ...box, class: row === cursor.row ? "here" : "" }, this.overlay);
        const line = html("tr", table, "", row.out ? "bad" : "");
        html("td", line, card.list.label);
        html("td", line, standing(card.list, row), "n");
        html("td", line, row.rank === null ? "" : score(row.score), "n");
      }
    }
    this.placeTip(cursor);
  }

  placeTip({ card, row }) {
    const box = this.root.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height } = this.tip;
    const left = Math.min(box.left + card.x + card.width / 2, innerWidth - width - 20);
    const under = box.top + card.y + row.top + row.height + 26;
    this.tip.style.left = `${Math.max(8, left)}px`;
    this.tip.style.top = `${under + height < innerHeight ? under : Math.max(8, under - height - row.height - 48)}px`;
  }
}

function standing(list, row) {
  if (!row.out) return `rank ${row.rank}`;
  if (row.rank !== null) return `${row.rank}: cut, by ${row.rank - list.ids.length}`;
  return list.dropped === null ? "not recorded" : "dropped";
}
