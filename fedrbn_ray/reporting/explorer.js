// The table of trials in report.html. Names reach the page as text nodes only, never as markup.
"use strict";

const data = JSON.parse(document.getElementById("trial-data").textContent);
const SIDES = ["A", "B"];
const chosen = [];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// As the tables round: a tie goes to the even digit.
const fixed = (value) => (value % 1 === 0.25 ? value - 0.01 : value).toFixed(1);

function scoreText(name, value) {
  if (value === undefined) return "-";
  if (name === "MACs") return value.toExponential(2).replace("+", "");
  return /\b([RS]A|ASR)$/.test(name) ? fixed(value) : value.toPrecision(4);
}

function signed(value) {
  if (Number.isNaN(value)) return "-";
  const text = fixed(Math.abs(value));
  return (value < 0 && text !== "0.0" ? "−" : "+") + text;
}

// "8/255" and "1e-05" sort and filter as the numbers that they are.
function number(text) {
  const parts = String(text).split("/");
  return parts.length > 2 || parts.includes("") ? NaN : parts[0] / (parts[1] ?? 1);
}

function textColumn(name, text) {
  const value = (row) => (text(row) === "-" ? undefined : text(row));
  return { name, text, value, label: true };
}

function scoreColumn(name, value, text = (each) => scoreText(name, each)) {
  return { name, text: (row) => text(value(row)), value: (row) => (Number.isNaN(value(row)) ? undefined : value(row)) };
}

function order(a, b) {
  const gap = number(a) - number(b);
  return Number.isNaN(gap) ? String(a).localeCompare(b, "en", { numeric: true }) : gap;
}

// A click on a heading sorts by it, and a second one reverses that. Missing values stay last.
function sortable(id, columns, rows, first = () => []) {
  const lines = new Map(rows.map((row) => {
    const cells = columns.map((c) => html("td", c.label ? { class: "label" } : {}, c.text(row)));
    return [row, html("tr", {}, first(row), cells)];
  }));
  const body = html("tbody", {}, [...lines.values()]);
  const headings = columns.map((column) => {
    const button = html("button", { type: "button" }, column.name);
    const heading = html("th", { scope: "col", class: column.label ? "label" : "" }, button);
    button.addEventListener("click", () => {
      const before = heading.getAttribute("aria-sort");
      const rising = before ? before === "descending" : Boolean(column.label);
      headings.forEach((each) => each.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
      rows.sort((x, y) => {
        const [a, b] = [column.value(x), column.value(y)];
        if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
        return rising ? order(a, b) : order(b, a);
      });
      fill(body, {}, rows.map((row) => lines.get(row)));
    });
    return heading;
  });
  const head = html("thead", {}, html("tr", {}, first(null), headings));
  return { lines, element: html("div", { class: "scroll tall" }, html("table", { id }, head, body)) };
}

const columns = [
  ...data.settings.map((name) => textColumn(name, (trial) => trial.settings[name])),
  ...data.scores.map((name) => scoreColumn(name, (trial) => trial.scores[name])),
  textColumn("status", (trial) => trial.status),
  ...(data.severalRuns ? [textColumn("run", (trial) => trial.run)] : []),
  textColumn("trial", (trial) => trial.name),
];

const unshown = Object.keys(data.trials[0].settings).map((name) => textColumn(name, (trial) => trial.settings[name]));

const RELATIONS = {
  "=": (gap) => gap === 0,
  "!=": (gap) => gap !== 0,
  "<": (gap) => gap < 0,
  "<=": (gap) => gap <= 0,
  ">": (gap) => gap > 0,
  ">=": (gap) => gap >= 0,
};

// A term is a condition on a column, as in lambda=0.5 or val_ra>40, or else any part of a row.
function condition(term) {
  const key = (name) => name.toLowerCase().replace(/^method\./, "").replace(/[ -]/g, "_").replace("λ", "lambda").replace("ε", "epsilon");
  const [, name, relation, wanted] = term.match(/^(.+?)(<=|>=|!=|=|<|>)(.+)$/) ?? [];
  const column = name && [...columns, ...unshown].find((each) => key(each.name) === key(name));
  if (!column) return (trial) => columns.some((c) => c.text(trial).toLowerCase().includes(term));
  return (trial) => {
    const shown = column.text(trial).toLowerCase();
    const gap = [shown, wanted].includes("-") && shown !== wanted ? NaN : order(shown, wanted);
    return RELATIONS[relation](gap);
  };
}

function ticks(low, high, whole) {
  const rough = (high - low || 1) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, [1, 2, 5, 10].find((k) => k * power >= rough) * power);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  return Array.from({ length: Math.max(2, last - first + 1) }, (_, k) => +((first + k) * step).toPrecision(12));
}

// A series is a list of [x, y]. With `joined`, its points make a line.
function plot(title, across, series, joined) {
  const points = series.flat();
  if (!points.length) return [];
  const [xs, ys] = [0, 1].map((k) => {
    const values = points.map((point) => point[k]).sort((a, b) => a - b);
    return ticks(values[0], values.at(-1), k === 0);
  });
  const x = (value) => 42 + (270 * (value - xs[0])) / (xs.at(-1) - xs[0]);
  const y = (value) => 185 - (160 * (value - ys[0])) / (ys.at(-1) - ys[0]);
  const marks = series.map((each, side) => svg("g", { class: SIDES[side] },
    joined ? svg("polyline", { points: each.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }) : [],
    joined && each.length > 30 ? [] : each.map(([a, b]) =>
      svg("circle", { cx: x(a), cy: y(b), r: 3 + side }, svg("title", {}, `${SIDES[side]}, ${across} ${a}: ${+b.toFixed(2)}`))),
  ));
  return svg("svg", { viewBox: "0 0 330 220", role: "img", "aria-label": `${title} by ${across}` },
    svg("text", { x: 42, y: 13, class: "title" }, title),
    ys.map((value) => svg("line", { x1: 42, x2: 312, y1: y(value), y2: y(value) })),
    ys.map((value) => svg("text", { x: 36, y: y(value) + 4, "text-anchor": "end" }, String(value))),
    xs.map((value) => svg("text", { x: x(value), y: 200, "text-anchor": "middle" }, String(value))),
    svg("text", { x: 177, y: 216, "text-anchor": "middle" }, across),
    marks,
  );
}

function overview() {
  const [a, b] = chosen;
  const settings = Object.keys(a.settings).filter((name) => b && a.settings[name] !== b.settings[name]);
  const line = (name, texts, gap = "") =>
    html("tr", {}, html("td", { class: "label" }, name), [...texts, ...(b ? [gap] : [])].map((text) => html("td", {}, text)));
  const headings = ["", ...SIDES.slice(0, chosen.length), ...(b ? ["A − B"] : [])];
  return html("div", { class: "scroll" }, html("table", { id: "overview" },
    html("thead", {}, html("tr", {}, headings.map((text) => html("th", { scope: "col" }, text)))),
    html("tbody", {},
      settings.map((name) => line(name, chosen.map((trial) => trial.settings[name]))),
      data.scores.map((name) => line(
        name,
        chosen.map((trial) => scoreText(name, trial.scores[name])),
        b && /\b([RS]A|ASR)$/.test(name) ? signed(a.scores[name] - b.scores[name]) : "",
      )),
      line("tested round", chosen.map((trial) => String(trial.testedRound ?? "-"))),
    ),
  ));
}

// Two trials may give one number to users of different domains, who then get a row each.
function userTable() {
  const users = new Map();
  chosen.forEach((trial, side) => trial.users.forEach(([user, domain, role, RA, SA]) => {
    const key = `${user} ${domain}`;
    if (!users.has(key)) users.set(key, { user, domain, sides: [] });
    users.get(key).sides[side] = { role, RA, SA };
  }));
  const each = (make) => chosen.map((_, side) => make(SIDES[side], (row) => row.sides[side] ?? {}));
  const scores = (name) => [
    ...each((side, of) => scoreColumn(`${name} ${side}`, (row) => of(row)[name])),
    ...(chosen[1] ? [scoreColumn(`${name} A − B`, (row) => row.sides[0]?.[name] - row.sides[1]?.[name], signed)] : []),
  ];
  return sortable("users", [
    textColumn("user", (row) => String(row.user)),
    textColumn("domain", (row) => row.domain),
    ...each((side, of) => textColumn(`role ${side}`, (row) => of(row).role ?? "-")),
    ...scores("RA"),
    ...scores("SA"),
  ], [...users.values()]).element;
}

function picture(pixels, side, caption, wrong = false) {
  const canvas = html("canvas", { width: side, height: side, role: "img", "aria-label": caption });
  const image = new ImageData(side, side);
  image.data.fill(255);
  pixels.forEach((value, k) => { image.data[k + Math.floor(k / 3)] = value; });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return html("figure", {}, canvas, html("figcaption", wrong ? { class: "wrong" } : {}, caption + (wrong ? " ✗" : "")));
}

function examples(trial, side) {
  const cards = trial.examples.map((example) => {
    const [clean, attacked] = example.pictures.map((k) => Array.from(atob(data.pictures[k]), (c) => c.charCodeAt(0)));
    const change = attacked.map((value, k) => value - clean[k]);
    const most = change.reduce((a, b) => Math.max(a, Math.abs(b)), 0);
    const [label, ...predicted] = example.classes;
    const [, domain, role] = trial.users[example.user];
    return html("div", { class: "example" },
      html("p", {}, `User ${example.user} (${domain}, ${role}): ${label}`),
      picture(clean, example.side, `clean: ${predicted[0]}`, predicted[0] !== label),
      picture(attacked, example.side, `attacked: ${predicted[1]}`, predicted[1] !== label),
      picture(change.map((value) => 128 + (127 * value) / (most || 1)), example.side, `change: ±${most}/255`),
    );
  });
  return html("div", {}, html("h4", {}, SIDES[side]), cards.length ? cards : html("p", {}, "This trial has stored no images."));
}

function compare() {
  const panel = document.getElementById("comparison");
  if (!chosen.length) return panel.replaceChildren();
  const curves = Object.keys(chosen[0].curves).map((name) => plot(name, "round", chosen.map((t) => t.curves[name]), true));
  const honest = chosen.map((trial) => trial.users.filter(([, , role]) => role !== "malicious"));
  const byUser = ["RA", "SA"].map((name, k) => plot(`test ${name}`, "user", honest.map((users) => users.map((u) => [u[0], u[3 + k]]))));
  panel.replaceChildren(
    ...chosen.map((trial, side) => html("p", { class: `key ${SIDES[side]}` },
      `${side ? "○ ╌" : "● ─"} ${SIDES[side]}: ${data.severalRuns ? `${trial.run}/` : ""}${trial.name}`)),
    overview(),
    html("p", { class: "notes" }, "One trial is one seed. Whether a lead is more than noise is in the paired differences."),
    html("h3", {}, "Learning curves"),
    html("div", { class: "plots", id: "curves" }, curves.flat()),
    html("h3", {}, "Users"),
    html("div", { class: "plots", id: "by-user" }, byUser.flat()),
    userTable(),
    html("h3", {}, "The first test image of some users, and what their model took it for"),
    html("div", { class: "examples" }, chosen.map(examples)),
  );
}

const boxes = new Map();

function tickBox(trial) {
  if (!trial) return html("th", { scope: "col", class: "label" }, "compare");
  const box = html("input", { type: "checkbox", "aria-label": `compare ${trial.name}` });
  box.addEventListener("change", () => {
    if (!box.checked) chosen.splice(chosen.indexOf(trial), 1);
    else if (chosen.push(trial) > 2) boxes.get(chosen.splice(1, 1)[0]).checked = false;
    compare();
  });
  boxes.set(trial, box);
  return html("td", { class: "label" }, box);
}

const table = sortable("trials", columns, [...data.trials], tickBox);
const search = document.getElementById("filter");

function filter() {
  const terms = search.value.toLowerCase().replace(/\s*(<=|>=|!=|=|<|>)\s*/g, "$1").split(/\s+/);
  const conditions = terms.filter(Boolean).map(condition);
  let shown = 0;
  for (const [trial, line] of table.lines) {
    line.hidden = !conditions.every((holds) => holds(trial));
    shown += !line.hidden;
  }
  document.getElementById("count").textContent = `${shown} of ${data.trials.length}`;
}

document.getElementById("comparison").before(table.element);
search.addEventListener("input", filter);
filter();
