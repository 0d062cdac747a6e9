"use strict";
// Formats, and the parts that pages are made of. Text only ever enters the page as text nodes.

const MIB = 2 ** 20;
const PAGE_ROWS = 100;

function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function link(text, ...path) {
  return Object.assign(el("a", text), { href: "#" + path.map(encodeURIComponent).join("/") });
}

function button(text, onclick) {
  return Object.assign(el("button", text), { type: "button", onclick });
}

// As the commands write it: rounded up, so that it is safe to paste.
function memory(bytes) {
  if (!bytes) return "–";
  if (bytes < MIB) return `${Math.ceil(bytes / 1024)}Ki`;
  if (bytes < 10240 * MIB && bytes % 2 ** 30) return `${Math.ceil(bytes / MIB)}Mi`;
  return `${Math.ceil((bytes / 2 ** 30) * 10) / 10}Gi`;
}

function amount(value) {
  if (value == null) return "–";
  if (Math.abs(value) < 1e-6) return "0";
  const digits = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en-US", digits);
}

function moment(seconds) {
  return new Date(seconds * 1000).toISOString().slice(0, 23).replace("T", " ");
}

function duration(seconds) {
  if (seconds < 120) return `${amount(seconds)} s`;
  return seconds < 7200 ? `${amount(seconds / 60)} min` : `${amount(seconds / 3600)} h`;
}

function card(title, figure, kind = "plain") {
  return el(`div.card.${kind}`, el("h2", title), el("p.figure", figure));
}

// A column has a title, a row's value, and a way to show that. One with `text` is for names.
// `state` holds the order and the search, so that they last while another page is visited.
function table(rows, columns, state = {}, ...tools) {
  const [head, body, foot] = [el("tr"), el("tbody"), el("p.quiet")];
  const cell = (tag, column, content) => el(column.text ? `${tag}.text` : tag, content);

  function chosen() {
    const words = (state.search || "").toLowerCase();
    const names = columns.filter((column) => column.text);
    const has = (row) => names.some((c) => String(c.value(row) ?? "").toLowerCase().includes(words));
    const found = rows.filter(has);
    const by = columns[state.column];
    const compare = (a, b) => (by.text ? String(a ?? "").localeCompare(b ?? "", "en", { numeric: true }) : (a ?? 0) - (b ?? 0));
    return by ? found.sort((a, b) => state.sign * compare(by.value(a), by.value(b))) : found;
  }

  function draw() {
    const found = chosen();
    const shown = found.slice(0, state.most || PAGE_ROWS);
    const content = (c, row) => (c.show ? c.show(c.value(row), row) : (c.value(row) ?? "–"));
    body.replaceChildren(...shown.map((row) => el("tr", columns.map((c) => cell("td", c, content(c, row))))));
    [...head.children].forEach((th, index) => {
      th.ariaSort = index !== state.column ? null : state.sign > 0 ? "ascending" : "descending";
    });
    foot.replaceChildren(found.length ? "" : "Nothing matches.");
    if (found.length > shown.length) {
      const more = button("Show more", () => ((state.most = shown.length + 5 * PAGE_ROWS), draw()));
      foot.append(`${amount(shown.length)} of ${amount(found.length)} `, more);
    }
  }

  columns.forEach((column, index) => {
    const sort = () => {
      state.sign = state.column === index ? -state.sign : column.text ? 1 : -1;
      state.column = index;
      draw();
    };
    head.append(cell("th", column, button(column.title, sort)));
  });
  const search = Object.assign(el("input"), { type: "search", placeholder: "Search", ariaLabel: "Search" });
  search.value = state.search || "";
  search.oninput = () => ((state.search = search.value), draw());
  draw();
  const bar = "search" in state && el("div.tools", search, tools);
  return el("div", bar, el("div.scroll", el("table", el("thead", head), body)), foot);
}
