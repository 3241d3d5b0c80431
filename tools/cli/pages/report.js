// The page of `drvgpu report`.

const { summary, plots } = data;
const timed = plots.by_time.length > 0;
const nameTag = (tag) => (tag === "" ? html("em", {}, "no tag") : tag);
const formatShare = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;

function drawHistory(byTime) {
  const slices = byTime ? plots.by_time : plots.by_event;
  const end = byTime ? summary.duration_ns : summary.events;
  const format = byTime ? formatTime : formatCount;
  const edge = (i) => (i * end) / slices.length;
  const frame = {
    title: "Live and reserved bytes", width: 1090, height: 270, xLabel: byTime ? "time" : "events",
    x: linearAxis(end, format, { exact: true, whole: true }),
    y: linearAxis(summary.peak_reserved_bytes, formatBytes, { binary: true }),
  };
  return plot(frame, (toX, toY) => {
    const steps = (field) => slices.flatMap((slice, i) =>
      [[toX(edge(i)), toY(slice[field])], [toX(edge(i + 1)), toY(slice[field])]]);
    const area = (field, colour) => svg("polygon", {
      points: toPoints([[toX(0), toY(0)], ...steps(field), [toX(end), toY(0)]]),
      style: `fill:var(--${colour})`,
    });
    const peak = byTime ? plots.peak_time_ns : summary.peak_event - 0.5;
    const late = peak > end / 2;
    const [peakX, peakY] = [toX(peak), toY(summary.peak_live_bytes)];
    const probes = slices.map(([least, most, reserved], i) =>
      svg("rect", { class: "probe", x: toX(edge(i)), width: toX(edge(1)) - toX(0),
                    y: toY(reserved), height: toY(0) - toY(reserved) },
        svg("title", {}, `${format(edge(i + 1))}: ${formatBytes(least)} to ${formatBytes(most)} ` +
                         `live, ${formatBytes(reserved)} reserved`)));
    return [area(1, "pale"), area(0, "blue"), line(steps(2), "orange"), probes,
      dot(peakX, peakY, 4, "text", "the peak"),
      svg("text", { class: "mark", x: peakX + (late ? -8 : 8), y: peakY - 8,
                    "text-anchor": late ? "end" : "start" },
        `peak ${formatBytes(summary.peak_live_bytes)}`)];
  });
}

function historyCard() {
  let byTime = timed;
  const holder = html("div", {}, drawHistory(byTime));
  const button = timed ? html("button", { type: "button" }, "Plot against events") : null;
  button?.addEventListener("click", () => {
    byTime = !byTime;
    button.textContent = `Plot against ${byTime ? "events" : "time"}`;
    holder.replaceChildren(drawHistory(byTime));
  });
  return card(["Live and reserved bytes", button], holder,
    legend([["live throughout a slice", "blue"], ["most live in a slice", "pale"],
            ["reserved by the pool", "orange"]]));
}

/** Each class runs from a power of two to the next. Class 0 takes the place before class 1. */
function histogram(title, classes, format, xLabel, yLabel) {
  if (classes.length === 0) return card(title, note("There are none."));
  const position = (from) => (from === 0 ? -1 : Math.round(Math.log2(from)));
  const [low, high] = [position(classes[0].from), position(classes.at(-1).from) + 1];
  const ticks = [];
  for (let at = low; at <= high; at += Math.ceil((high - low) / 6)) ticks.push(at);
  const x = { ticks, format: (at) => format(at < 0 ? 0 : 2 ** at),
              place: (at) => (at - low) / (high - low) };
  const y = linearAxis(Math.max(...classes.map(({ count }) => count)), formatCount, { whole: true });
  return card(title, plot({ title, x, y, xLabel, yLabel }, (toX, toY) =>
    classes.map(({ from, count, bytes }) => {
      const at = position(from);
      const height = Math.max(1.5, toY(0) - toY(count));
      return svg("rect", { x: toX(at) + 1, width: toX(at + 1) - toX(at) - 2, y: toY(0) - height,
                           height, style: "fill:var(--blue)" },
        svg("title", {}, `${x.format(at)} to under ${x.format(at + 1)}: ` +
                         `${formatCount(count)} ${yLabel}, ${formatBytes(bytes)} in all`));
    })));
}

function holderCards(holders) {
  const shares = (name, rows, label) => table([name, "blocks", "bytes", "share", ""],
    rows.map((row) => [label(row), formatCount(row.count), formatBytes(row.bytes),
                       formatShare(row.bytes, holders.bytes), bar(row.bytes / holders.bytes)]));
  const cut = (shown, all) =>
    (shown < all ? note(`The largest ${shown} of ${formatCount(all)}.`) : null);
  const tagged = holders.tags.some(({ tag }) => tag !== "");
  const bySize = [...holders.sizes].sort((a, b) => b.bytes - a.bytes);
  const nameClass = ({ from }) => `${formatBytes(from)} to ${formatBytes(2 * from)}`;
  const byOwner = tagged
    ? card("By tag", shares("tag", holders.tags, ({ tag }) => nameTag(tag)),
           cut(holders.tags.length, holders.tag_count))
    : card("By size", shares("size of block", bySize, nameClass),
           note("These blocks have no tags. A ScopedTag names those that it covers."));
  const byType = holders.types.length > 1
    ? card("By memory type", shares("type", holders.types, ({ type }) => type)) : null;
  return grid(html("div", { class: "stack" }, byOwner, byType),
    card("Largest blocks",
      table(["tag", "size", "type", "from event", "to event"], holders.largest.map((block) =>
        [nameTag(block.tag), formatBytes(block.bytes), block.type, formatCount(block.allocated_at),
         block.freed_at === null ? "never freed" : formatCount(block.freed_at)])),
      cut(holders.largest.length, holders.count)));
}

function poolMapCard() {
  const [columns, side] = [64, 8];
  const cellBytes = summary.reserved_at_peak_bytes / plots.map.length;
  const cells = plots.map.map((percent, i) =>
    svg("rect", { x: (i % columns) * side, y: Math.floor(i / columns) * (side - 2),
                  width: side - 1, height: side - 3,
                  style: `fill:color-mix(in srgb,var(--blue) ${percent}%,var(--idle))` },
      svg("title", {}, `at ${formatBytes(i * cellBytes)}: ${percent}% in use`)));
  const viewBox = `0 0 ${columns * side} ${(plots.map.length / columns) * (side - 2)}`;
  return card("Reserved memory, in order of address",
    svg("svg", { viewBox, role: "img", "aria-label": "A map of the pool" }, cells),
    legend([["in use", "blue"], ["hole", "idle"]]), note(`A cell is ${formatBytes(cellBytes)}.`));
}

function describeTrace() {
  const { at_peak: atPeak, holes_at_peak: holes, never_freed: left } = summary;
  const footprint = formatNumber(summary.peak_reserved_bytes / summary.peak_live_bytes);
  return [
    figures([
      ["Peak live", formatBytes(summary.peak_live_bytes),
       `${plural(atPeak.count, "block")}, event ${formatCount(summary.peak_event)}`],
      ["Peak reserved", formatBytes(summary.peak_reserved_bytes), `${footprint}× the peak live`],
      ["Holes at the peak", formatBytes(holes.bytes),
       `${plural(holes.count, "hole")}, largest ${formatBytes(holes.largest_bytes)}`],
      ["Never freed", formatBytes(left.bytes), plural(left.count, "block")]]),
    historyCard(),
    heading("Who holds what at the peak"), holderCards(atPeak),
    heading("The pool's holes at the peak"),
    note("Reserved bytes and holes come from playing the trace through DrvGPU's pool, on a " +
         `simulated device of ${formatBytes(summary.simulated_device_bytes)} that is never behind ` +
         "the host. They are not those of the allocator that recorded it."),
    grid(poolMapCard(), histogram("Sizes of the holes", holes.sizes, formatBytes, "size", "holes")),
    heading("Sizes and lifetimes"),
    grid(histogram("Sizes of all blocks", plots.sizes, formatBytes, "size", "blocks"),
         histogram("Lifetimes of the blocks that were freed", plots.lifetimes,
                   timed ? formatTime : formatCount,
                   timed ? "lifetime" : "lifetime in events", "blocks")),
    heading("Blocks never freed"),
    left.count === 0 ? note("Every block was freed.") : holderCards(left)];
}

show(`Memory of ${summary.file.split("/").at(-1)}`,
  [plural(summary.events, "event"), plural(summary.blocks, "block"),
   plural(summary.streams, "stream"), ...(timed ? [formatTime(summary.duration_ns)] : []),
   `DrvGPU ${summary.version}`].join(" · "),
  summary.warnings.map((warning) => html("p", { class: "warning" }, `Warning: ${warning}`)),
  summary.peak_live_bytes === 0 ? note("The trace allocates no memory.") : describeTrace());
