// The page of `drvgpu report`.

const { summary, plots } = data;
const timed = Object.values(plots).some((side) => side.by_time.length > 0);
const nameTag = (tag) => (tag === "" ? html("em", {}, "no tag") : tag);
const formatShare = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const COLOURS = ["blue", "green", "purple", "gold", "teal", "pink", "pale", "grey"];

/** What the recording's own allocator reserved, which is known of the device alone. */
const getRecorded = (side) => (side === "device" ? summary.recorded : null);

function drawHistory(side, byTime, stack) {
  const [memory, recorded] = [summary[side], getRecorded(side)];
  const axis = byTime ? "by_time" : "by_event";
  const slices = plots[side][axis];
  const bands = plots[side][stack].map((band, i) =>
    ({ name: band.name === null ? "all others" : band.name || "no tag", colour: COLOURS[i],
       bytes: band[axis] }));
  const end = byTime ? summary.duration_ns : summary.events;
  const format = byTime ? formatTime : formatCount;
  const edge = (i) => (i * end) / slices.length;
  const frame = {
    title: "Live and reserved bytes", width: 1090, height: 270, xLabel: byTime ? "time" : "events",
    x: linearAxis(end, format, { exact: true, whole: true }),
    y: linearAxis(Math.max(memory.peak_reserved_bytes, recorded?.peak_reserved_bytes ?? 0),
                  formatBytes, { binary: true }),
  };
  const picture = plot(frame, (toX, toY) => {
    const steps = (values) => values.flatMap((value, i) =>
      [[toX(edge(i)), toY(value)], [toX(edge(i + 1)), toY(value)]]);
    let top = slices.map(() => 0);
    const areas = bands.map(({ colour, bytes }) => {
      const bottom = top;
      top = bottom.map((below, i) => below + bytes[i]);
      return svg("polygon", { points: toPoints([...steps(top), ...steps(bottom).reverse()]),
                              style: `fill:var(--${colour})` });
    });
    const peak = byTime ? plots[side].peak_time_ns : memory.peak_event - 0.5;
    const late = peak > end / 2;
    const [peakX, peakY] = [toX(peak), toY(memory.peak_live_bytes)];
    const probes = slices.map(([least, most, reserved], i) =>
      svg("rect", { class: "probe", x: toX(edge(i)), width: toX(edge(1)) - toX(0),
                    y: toY(reserved), height: toY(0) - toY(reserved) },
        svg("title", {}, [
          `${format(edge(i + 1))}: ${formatBytes(least)} to ${formatBytes(most)} live, ` +
          `${formatBytes(reserved)} reserved (simulated)`,
          ...bands.filter(({ bytes }) => bytes[i] > 0)
            .map(({ name, bytes }) => `${name}: ${formatBytes(bytes[i])}`)].join("\n"))));
    const reservedLine = (field, colour) => line(steps(slices.map((slice) => slice[field])), colour);
    return [areas, recorded ? reservedLine(3, "text") : null, reservedLine(2, "orange"), probes,
      dot(peakX, peakY, 4, "text", "the peak"),
      svg("text", { class: "mark", x: peakX + (late ? -8 : 8), y: peakY - 8,
                    "text-anchor": late ? "end" : "start" },
        `peak ${formatBytes(memory.peak_live_bytes)}`)];
  });
  return [picture, legend(bands.map(({ name, colour }) => [name, colour])),
    legend([["reserved by DrvGPU's pool (simulated)", "orange"],
            ...(recorded ? [[`reserved by ${recorded.allocator} (recorded)`, "text"]] : [])], "lines")];
}

function historyCard(side) {
  let [byTime, byPool] = [timed, false];
  const holder = html("div", {});
  const button = (change) => {
    const node = html("button", { type: "button" });
    node.addEventListener("click", () => { change(); draw(); });
    return node;
  };
  const axisButton = button(() => { byTime = !byTime; });
  const stackButton = button(() => { byPool = !byPool; });
  function draw() {
    axisButton.textContent = `Plot against ${byTime ? "events" : "time"}`;
    stackButton.textContent = `Stack by ${byPool ? "tag" : "pool"}`;
    holder.replaceChildren(...drawHistory(side, byTime, byPool ? "pools" : "tags"));
  }
  draw();
  return card(["Live and reserved bytes", timed ? axisButton : null, stackButton], holder);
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

function poolMapCard(side) {
  const [columns, width] = [64, 8];
  const cellBytes = summary[side].reserved_at_peak_bytes / plots[side].map.length;
  const cells = plots[side].map.map((percent, i) =>
    svg("rect", { x: (i % columns) * width, y: Math.floor(i / columns) * (width - 2),
                  width: width - 1, height: width - 3,
                  style: `fill:color-mix(in srgb,var(--blue) ${percent}%,var(--idle))` },
      svg("title", {}, `at ${formatBytes(i * cellBytes)}: ${percent}% in use`)));
  const viewBox = `0 0 ${columns * width} ${(plots[side].map.length / columns) * (width - 2)}`;
  return card("Reserved memory, in order of address",
    svg("svg", { viewBox, role: "img", "aria-label": "A map of the pool" }, cells),
    legend([["in use", "blue"], ["hole", "idle"]]), note(`A cell is ${formatBytes(cellBytes)}.`));
}

function describeSide(side) {
  const [memory, recorded] = [summary[side], getRecorded(side)];
  const { at_peak: atPeak, holes_at_peak: holes, never_freed: left } = memory;
  const reserved = (label, bytes) =>
    [label, formatBytes(bytes), `${formatNumber(bytes / memory.peak_live_bytes)}× the peak live`];
  return [
    heading(side === "device" ? "Device memory" : "Host memory, pinned and pageable"),
    figures([
      ["Peak live", formatBytes(memory.peak_live_bytes),
       `${plural(atPeak.count, "block")}, event ${formatCount(memory.peak_event)}`],
      ...(recorded ? [reserved(`${recorded.allocator} reserved (recorded)`,
                               recorded.peak_reserved_bytes)] : []),
      reserved("Peak reserved (simulated)", memory.peak_reserved_bytes),
      ["Holes at the peak (simulated)", formatBytes(holes.bytes),
       `${plural(holes.count, "hole")}, largest ${formatBytes(holes.largest_bytes)}`],
      ["Never freed", formatBytes(left.bytes), plural(left.count, "block")]]),
    historyCard(side),
    fold("Who holds what at the peak", side === "device", holderCards(atPeak)),
    fold("The pool's holes at the peak (simulated)", false,
      grid(poolMapCard(side),
           histogram("Sizes of the holes", holes.sizes, formatBytes, "size", "holes"))),
    fold("Sizes and lifetimes", false,
      grid(histogram("Sizes of all blocks", plots[side].sizes, formatBytes, "size", "blocks"),
           histogram("Lifetimes of the blocks that were freed", plots[side].lifetimes,
                     timed ? formatTime : formatCount,
                     timed ? "lifetime" : "lifetime in events", "blocks"))),
    fold("Blocks never freed", false,
      left.count === 0 ? note("Every block was freed.") : holderCards(left))];
}

const nameCopies = ({ from, to, route }) => `${from} to ${to}, ${route}`;

function linkCard(direction) {
  const groups = summary.copies.filter((group) => group.direction === direction && group.seconds);
  const series = groups.map((group, i) => ({
    name: nameCopies(group), colour: COLOURS[i % COLOURS.length],
    points: group.sizes.filter((size) => size.seconds)
      .map((size) => [size.bytes / size.count, size.gb_per_s]),
  })).filter(({ points }) => points.length > 0);
  if (series.length === 0) return null;
  const link = Math.max(...groups.map((group) => group.link_gb_per_s));
  return ratePlot(direction === "upload" ? "Uploads" : "Downloads", series, "size of a copy",
    formatBytes, link > 0 ? ["the link", link] : null);
}

function describeCopies() {
  const ifKnown = (value, format) => (value === null ? "–" : format(value));
  const rows = summary.copies.map((group) => [
    nameCopies(group), formatCount(group.count), formatBytes(group.bytes),
    ifKnown(group.seconds, (seconds) => formatTime(1e9 * seconds)),
    ifKnown(group.gb_per_s, formatNumber),
    ifKnown(group.share_of_link, (share) => formatShare(share, 1)),
    group.share_of_link === null ? "" : bar(Math.min(group.share_of_link, 1))]);
  const linked = summary.copies.some((group) => group.link_gb_per_s);
  return [heading("Copies"),
    card("By kind and route",
      table(["copy", "calls", "bytes", "time", "GB/s", "of the link", ""], rows),
      note(linked ? "The link's speed is that of a large pinned copy, measured as the trace began."
                  : "The trace gives no speed for a link between host and device.")),
    grid(linkCard("upload"), linkCard("download"))];
}

const describeFindings = () => [heading("What to change"),
  summary.findings.length === 0
    ? note("Nothing stands out: no memory keeps growing, and few copies are pageable or small.")
    : html("div", { class: "findings" }, summary.findings.map(({ title, evidence, fix }) =>
        card(title, note(evidence), html("p", { class: "fix" }, fix))))];

const sides = Object.keys(plots);
show(`Memory of ${summary.file.split("/").at(-1)}`,
  [plural(summary.events, "event"), plural(summary.blocks, "block"),
   plural(summary.streams, "stream"), ...(timed ? [formatTime(summary.duration_ns)] : []),
   `DrvGPU ${summary.version}`].join(" · "),
  summary.warnings.map((warning) => html("p", { class: "warning" }, `Warning: ${warning}`)),
  describeFindings(),
  sides.length === 0 ? note("The trace allocates no memory.") : sides.map(describeSide),
  summary.copies.length === 0 ? null : describeCopies(),
  sides.length === 0 ? null
    : note("Simulated figures come from playing the trace through one DrvGPU pool of each type, " +
           `on a device of ${formatBytes(summary.simulated_device_bytes)} that is never behind ` +
           "the host. They are not those of the run that was recorded."));
