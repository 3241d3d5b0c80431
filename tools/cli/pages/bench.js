// The page of `drvgpu bench`.

function copyCards() {
  const nameOf = (row) => `${row.memory}, ${row.direction}`;
  return [...new Set(data.copies.map(nameOf))].map((title) => {
    const rows = data.copies.filter((row) => nameOf(row) === title);
    const series = (name, colour, key) =>
      ({ name, colour, points: rows.map((row) => [row.bytes, row[key]]) });
    return ratePlot(title,
      [series("raw driver", "orange", "driver_gb_per_s"), series("DrvGPU", "blue", "gb_per_s")],
      "size of a copy", formatBytes);
  });
}

function allocationCard() {
  const rows = data.allocation;
  const title = "The time of an allocation with its free";
  const x = logAxis(rows.flatMap((row) => [row.ns, row.driver_ns]), 10, formatTime);
  const y = { ticks: rows.map((_, i) => i), format: () => "",
              place: (i) => 1 - (i + 0.5) / rows.length };
  const draw = (toX, toY) => rows.map((row, i) => [
    svg("text", { x: toX(x.ends[0]), y: toY(i) - 10 }, row.workload),
    dot(toX(row.driver_ns), toY(i), 5, "orange", formatTime(row.driver_ns)),
    dot(toX(row.ns), toY(i), 5, "blue", formatTime(row.ns))]);
  // A ratio to a CPU's runtime would be taken for one to a GPU's driver.
  const onGpu = (cell) => (data.is_gpu ? [cell] : []);
  return grid(
    card(title, plot({ title, x, y, xLabel: "time" }, draw),
      legend([["raw driver", "orange"], ["DrvGPU", "blue"]])),
    card("In figures", table(["workload", "DrvGPU", "raw driver", ...onGpu("speed-up")],
      rows.map((row) => [row.workload, formatTime(row.ns), formatTime(row.driver_ns),
                         ...onGpu(`${formatNumber(row.driver_ns / row.ns)}×`)]))));
}

function comparisonCard({ title, unit, results }, remark) {
  const most = Math.max(...results.map(({ value }) => value));
  return card(title, table(["", unit, ""], results.map(({ name, value }) =>
    [name, formatNumber(value), bar(value / most)])), note(remark));
}

const curveCard = ({ title, results }, xLabel, format) => ratePlot(title,
  [{ name: "read", colour: "blue", points: results.map(({ size, value }) => [size, value]) }],
  xLabel, format);

function drawRoofline(roofline, kernels) {
  const ridge = roofline.ridge_flop_per_byte;
  const roof = (intensity) => Math.min(roofline.gflop_per_s, intensity * roofline.gb_per_s);
  const x = logAxis([ridge / 100, ridge * 10, ...kernels.map((one) => one.flop_per_byte)], 10,
    formatNumber);
  const y = logAxis([...x.ends.map(roof), ...kernels.map((one) => one.gflop_per_s)], 10,
    formatNumber);
  const frame = { title: "Roofline", x, y, xLabel: "FLOP a byte", yLabel: "GFLOP/s",
                  width: 1090, height: 320 };
  const picture = plot(frame, (toX, toY) => {
    const mark = (intensity, rate, colour, text, offset) => [
      dot(toX(intensity), toY(rate), 5, colour, text),
      svg("text", { class: "mark", x: toX(intensity), y: toY(rate) + offset,
                    "text-anchor": "middle" }, text)];
    return [line([x.ends[0], ridge, x.ends[1]].map((at) => [toX(at), toY(roof(at))]), "blue"),
      mark(ridge, roof(ridge), "blue", `ridge: ${formatNumber(ridge)} FLOP a byte`, -10),
      kernels.map((one) => mark(one.flop_per_byte, one.gflop_per_s, "green", one.name, 18))];
  });
  if (kernels.length === 0) return [picture];
  return [picture, table(["kernel", "FLOP a byte", "GFLOP/s", "of the roof", "bound by"],
    kernels.map(({ name, flop_per_byte: intensity, gflop_per_s: rate }) =>
      [name, formatNumber(intensity), formatNumber(rate),
       `${formatNumber((100 * rate) / roof(intensity))}%`, intensity < ridge ? "memory" : "compute"]))];
}

function rooflineCard(roofline) {
  const kernels = [...roofline.kernels];
  const holder = html("div", {}, drawRoofline(roofline, kernels));
  const number = (label, name, placeholder) => html("label", {}, label,
    html("input", { name, placeholder, type: "number", step: "any", min: "1e-30", max: "1e30",
                    required: "" }));
  const form = html("form", {},
    html("label", {}, "Name", html("input", { name: "kernel", placeholder: "my kernel", maxlength: 60 })),
    number("FLOPs", "flops", "2e9"), number("Bytes read and written", "bytes", "12e9"),
    number("Seconds", "seconds", "0.005"), html("button", {}, "Place it"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const { kernel, flops, bytes, seconds } = form.elements;
    kernels.push({ name: kernel.value || kernel.placeholder,
                   flop_per_byte: flops.valueAsNumber / bytes.valueAsNumber,
                   gflop_per_s: flops.valueAsNumber / seconds.valueAsNumber / 1e9 });
    holder.replaceChildren(...drawRoofline(roofline, kernels));
  });
  return card("Where does your kernel stand?", holder, form,
    note("Left of the ridge, moving fewer bytes is what helps. A kernel can pass the roof if its " +
         "data stays in a cache, or if it uses other units than FP32."));
}

function profileSections({ skipped, groups, roofline }) {
  if (skipped) return [heading("The device's memory"), note(`The profile was skipped: ${skipped}.`)];
  return [
    heading("Roofline"),
    figures([
      ["Read bandwidth", `${formatNumber(roofline.gb_per_s)} GB/s`,
       `over ${groups.working_set.results.at(-1).name}`],
      ["FP32 rate", `${formatNumber(roofline.gflop_per_s)} GFLOP/s`, "a multiply-add counts as two"],
      ["Ridge", formatNumber(roofline.ridge_flop_per_byte), "FLOP a byte"]]),
    rooflineCard(roofline),
    heading("The device's memory"),
    grid(
      curveCard(groups.working_set, "working set", formatBytes),
      curveCard(groups.occupancy, "threads per compute unit", formatCount),
      comparisonCard(groups.latency, "One thread follows a chain of that size. Less is better."),
      comparisonCard(groups.access, "Only the bytes that the kernel uses are counted."),
      comparisonCard(groups.layout, "An array of structs brings the unused fields along."),
      comparisonCard(groups.transpose, "Tiles of 32 × 32 words; a row of 33 spreads the banks."),
      comparisonCard(groups.reduction, "The busy threads are scattered, or side by side."),
      comparisonCard(groups.fusion, "Both are credited with one read and one write."))];
}

show(data.device, `${data.backend} backend · every result verified · DrvGPU ${data.version}`,
  data.is_gpu ? [] : note("This device is not a GPU: these figures are a CPU's."),
  profileSections(data.profile),
  heading("Allocation"), allocationCard(),
  heading("Copies"), grid(copyCards()));
