// The charts. Plotly reads markup in its labels, so a user's text goes through `label`.

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function label(text) {
  const short = text.length > 24 ? `…${[...text].slice(-23).join("")}` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// It is drawn once it is in the page, and so has a width.
function chart(title, traces, x, y, more = {}) {
  const node = Object.assign(el("div.chart"), { role: "img", ariaLabel: title });
  const axis = { gridcolor: colour("line"), zerolinecolor: colour("line"), automargin: true };
  [x, y] = [x, y].map((each) => (each.title ? { ...each, title: { ...each.title, standoff: 8 } } : each));
  const layout = {
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { color: colour("quiet"), family: "system-ui, sans-serif" },
    margin: { l: 64, r: 16, t: 16, b: x.title ? 56 : 44 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    showlegend: traces.length > 1,
    // On a touch screen, a drag scrolls the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: { ...axis, ...x },
    yaxis: { ...axis, rangemode: "tozero", exponentformat: "none", ...y },
    ...more,
  };
  queueMicrotask(() => Plotly.newPlot(node, traces, layout, { responsive: true, displayModeBar: false }));
  return [el("h2", title), node];
}

function line(name, x, y, tone, style = {}) {
  return { name, x, y, mode: x.length > 1 ? "lines" : "markers", line: { color: colour(tone), ...style } };
}

function dots(name, x, y, tone, marker = {}) {
  return { name, x, y, mode: "markers", marker: { color: colour(tone), size: 6, ...marker } };
}

function usageChart(hours) {
  const span = hours.at(-1)[0] - hours[0][0];
  const [period, step] = span > 200 * 86400 ? ["week", 604800] : span > 3 * 86400 ? ["day", 86400] : ["hour", 3600];
  const sums = new Map();
  for (const [time, ...values] of hours) {
    const key = Math.floor(time / step) * step;
    sums.set(key, values.map((value, n) => value + (sums.get(key)?.[n] ?? 0)));
  }
  const x = [...sums.keys()].map((at) => moment(at).slice(0, 16));
  const kinds = [["Declared", "quiet"], ["Reserved", "blue"], ["Used at peak", "green"]];
  const traces = kinds.map(([name, tone], n) => {
    return { type: "bar", name, x, y: [...sums.values()].map((each) => each[n]), marker: { color: colour(tone) } };
  });
  traces[0].opacity = 0.35;
  const layout = { barmode: "overlay", hovermode: "x unified" };
  const times = x.length > 1 ? { type: "date" } : { type: "category" };
  return chart(`Memory by the ${period}`, traces, times, { title: { text: "GiB-hours" } }, layout);
}

// A task's sizes in the unit that suits them, and its OOMs apart from its other peaks.
function scaled(task) {
  const { peak, granted, declared, ooms } = task.chart;
  const [unit, size] = Math.max(...peak, ...granted, ...declared) > 4096 ? ["GiB", 1024] : ["MiB", 1];
  const scale = (values) => values.map((value) => (value == null ? null : value / size));
  const died = new Set(ooms);
  const heights = scale(peak.map((value, n) => value ?? granted[n] ?? declared[n] ?? 0));
  function peaks(x) {
    const pick = (values, isOom) => values.filter((_, n) => died.has(n) === isOom && x[n] != null);
    const cross = { symbol: "x", size: 10 };
    const both = [
      dots("Peak", pick(x, false), pick(heights, false), "green"),
      dots("OOM", pick(x, true), pick(heights, true), "red", cross),
    ];
    return both.filter((trace) => trace.x.length);
  }
  return { axis: { title: { text: unit } }, scale, peaks };
}

function timeChart(task) {
  const { axis, scale, peaks } = scaled(task);
  const { time, granted, declared, edits } = task.chart;
  const x = time.map(moment);
  const traces = [
    line("Declared", x, scale(declared), "quiet", { dash: "dash", width: 1.5, shape: "vh" }),
    line("Granted", x, scale(granted), "blue", { width: 1.5, shape: "vh" }),
  ].filter((trace) => trace.y.some((value) => value));
  traces.push(...peaks(x));
  // Upright lines, on an axis of their own from the bottom to the top.
  function marks(name, times, tone, dash) {
    const ends = times.flatMap((at) => [moment(at), moment(at), null]);
    const trace = line(name, ends, times.flatMap(() => [0, 1, null]), tone, { dash, width: 2 });
    if (times.length) traces.push({ ...trace, yaxis: "y2", hoverinfo: "x+name" });
  }
  const drifts = (metric) => task.alarms.filter((each) => each[1] === metric).map(([at]) => at);
  marks("Code change", edits, "violet", "dot");
  marks("Memory drift", drifts("peak_memory"), "amber", "solid");
  marks("Run-time drift", drifts("runtime"), "amber", "dashdot");
  const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  return chart("Peaks against grants", traces, { type: "date" }, axis, { yaxis2, showlegend: true });
}

function inputChart(task) {
  const { axis, peaks } = scaled(task);
  const known = task.chart.input.filter((size) => size != null);
  const title = "Peak against input size";
  if (!known.length) return [el("h2", title), el("p.quiet", "No input size was recorded.")];
  const power = Math.min(3, Math.floor(Math.log2(Math.max(...known, 1)) / 10));
  const x = task.chart.input.map((size) => (size == null ? null : size / 1024 ** power));
  const isWide = Math.min(...known) > 0 && Math.max(...known) > 200 * Math.min(...known);
  const text = `Input, ${["bytes", "KiB", "MiB", "GiB"][power]}`;
  return chart(title, peaks(x), { title: { text }, type: isWide ? "log" : "linear" }, axis);
}

function runChart(run) {
  const y = run.stages.map((_, n) => n);
  const bars = {
    type: "bar",
    orientation: "h",
    y,
    base: run.stages.map((stage) => stage.started - run.started),
    x: run.stages.map((stage) => stage.ended - stage.started),
    marker: { color: run.stages.map((stage) => colour(stage.name === run.longest ? "amber" : "blue")) },
    hoverinfo: "x",
  };
  const names = { tickvals: y, ticktext: run.stages.map((stage) => label(stage.name)), autorange: "reversed", zeroline: false };
  const parts = chart("What ran", [bars], { title: { text: "Seconds" } }, names);
  parts[1].style.height = `${100 + 24 * y.length}px`;
  return parts;
}
