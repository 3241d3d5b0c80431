"use strict";
// What both pages draw with. Strings only ever become text nodes, so no tag can become markup.

const data = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child !== null));
  return node;
}
const html = (name, attributes, ...children) =>
  fill(document.createElement(name), attributes, children);
const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

const formatCount = (value) => Math.round(value).toLocaleString("en-US");
const formatNumber = (value) =>
  value >= 1000 ? formatCount(value) : String(Number(value.toPrecision(3)));
const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatWithUnits(value, base, units) {
  let unit = 0;
  for (; value >= base && unit < units.length - 1; ++unit) value /= base;
  return `${formatNumber(value)} ${units[unit]}`;
}
const formatBytes = (bytes) =>
  formatWithUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]);
const formatTime = (ns) => formatWithUnits(ns, 1000, ["ns", "µs", "ms", "s"]);

const note = (text) => html("p", {}, text);
const heading = (text) => html("h2", {}, text);
const card = (title, ...body) => html("section", { class: "card" }, html("h3", {}, title), body);
const fold = (title, open, ...body) =>
  html("details", open ? { open: "" } : {}, html("summary", {}, title), body);
const grid = (...cards) => html("div", { class: "grid" }, cards);
const bar = (share) => html("div", { class: "bar", style: `width:${100 * (share || 0)}%` });

/** Each entry is [label, value, remark]. */
const figures = (entries) =>
  html("div", { class: "figures" }, entries.map(([label, value, remark]) =>
    html("div", { class: "card" }, note(label), html("strong", {}, value), note(remark))));

/** Each entry is [label, the name of a colour in the style sheet]. */
const legend = (entries, shape = "areas") =>
  html("div", { class: `legend ${shape}` }, entries.map(([label, colour]) =>
    html("span", {}, html("i", { style: `background:var(--${colour})` }), label)));

function table(names, rows) {
  const row = (kind, cells) => html("tr", {}, cells.map((cell) => html(kind, {}, cell)));
  return html("div", { class: "rows" },
    html("table", {}, row("th", names), rows.map((cells) => row("td", cells))));
}

// An axis has ticks, a format for them, and `place`, which takes a value to the range 0 to 1.

/** From 0, with ticks at round numbers; with `binary`, at powers of two. */
function linearAxis(most, format, { binary = false, exact = false, whole = false } = {}) {
  const rough = (most || 1) / 5;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const round = binary ? 2 ** Math.ceil(Math.log2(rough))
                       : decade * [1, 2, 5, 10].find((factor) => decade * factor >= rough);
  const step = whole || binary ? Math.max(1, round) : round;
  const end = exact ? most || 1 : Math.max(1, Math.ceil(most / step)) * step;
  const ticks = Array.from({ length: Math.floor(end / step + 1e-9) + 1 }, (_, i) => i * step);
  return { ticks, format, place: (value) => value / end };
}

function logAxis(values, base, format) {
  const log = (value) => Math.log(value) / Math.log(base);
  const low = Math.floor(log(Math.min(...values)) + 1e-9);
  const high = Math.max(low + 1, Math.ceil(log(Math.max(...values)) - 1e-9));
  const ticks = [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 7)) ticks.push(base ** power);
  return { ticks, format, ends: [base ** low, base ** high],
           place: (value) => (log(value) - low) / (high - low) };
}

/** A frame with two axes. `draw` gets the functions from values to pixels, and gives the marks. */
function plot({ title, x, y, xLabel, yLabel = "", width = 520, height = 230 }, draw) {
  const [left, right, top, bottom] = [62, width - 28, 24, height - 38];
  const toX = (value) => left + x.place(value) * (right - left);
  const toY = (value) => bottom - y.place(value) * (bottom - top);
  const text = (atX, atY, anchor, words) =>
    svg("text", { x: atX, y: atY, "text-anchor": anchor }, words);
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    y.ticks.map((tick) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: toY(tick), y2: toY(tick) }),
      text(left - 6, toY(tick) + 4, "end", y.format(tick))]),
    x.ticks.map((tick) => [
      svg("line", { class: "rule", x1: toX(tick), x2: toX(tick), y1: bottom, y2: bottom + 4 }),
      text(toX(tick), bottom + 16, "middle", x.format(tick))]),
    text((left + right) / 2, height - 4, "middle", xLabel),
    text(left - 6, 11, "end", yLabel),
    draw(toX, toY));
}

const toPoints = (pairs) => pairs.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join(" ");
const line = (pairs, colour) =>
  svg("polyline", { points: toPoints(pairs), style: `fill:none;stroke:var(--${colour});stroke-width:2` });
const dot = (x, y, radius, colour, tip) =>
  svg("circle", { cx: x, cy: y, r: radius, style: `fill:var(--${colour})` }, svg("title", {}, tip));

/** Each series is {name, colour, points}, with points of [x, GB/s]. A ceiling is [name, GB/s]. */
function ratePlot(title, series, xLabel, format, ceiling = null) {
  const all = series.flatMap(({ points }) => points);
  const x = logAxis(all.map(([size]) => size), 2, format);
  const y = linearAxis(Math.max(ceiling?.[1] ?? 0, ...all.map(([, rate]) => rate)), formatNumber);
  return card(title,
    plot({ title, x, y, xLabel, yLabel: "GB/s" }, (toX, toY) => [
      ceiling && [
        line(x.ends.map((size) => [toX(size), toY(ceiling[1])]), "orange"),
        svg("text", { class: "mark", x: toX(x.ends[0]), y: toY(ceiling[1]) - 5 },
          `${ceiling[0]}: ${formatNumber(ceiling[1])} GB/s`)],
      series.map(({ name, colour, points }) => [
        line(points.map(([size, rate]) => [toX(size), toY(rate)]), colour),
        points.map(([size, rate]) => dot(toX(size), toY(rate), 3, colour,
          `${name}, ${format(size)}: ${formatNumber(rate)} GB/s`))])]),
    legend(series.map(({ name, colour }) => [name, colour])));
}

/** Puts the page together. The mark on the body says that all of it was drawn. */
function show(title, subtitle, ...sections) {
  document.title = title;
  fill(main, {}, [html("h1", {}, title), note(subtitle), sections]);
  document.body.dataset.state = "drawn";
}
