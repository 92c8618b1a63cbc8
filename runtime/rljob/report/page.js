"use strict";

const runs = JSON.parse(document.getElementById("data").textContent);
const COLORS = ["#3b7ddd", "#e8833a", "#2fa36b", "#d1495b", "#8e6bd1", "#1fa8b8", "#c9a227", "#d36fb0", "#8a6f56", "#7c8796"];
const DASHES = ["solid", "dot", "dash", "dashdot", "longdash", "longdashdot"];
const CONFIG = {displayModeBar: false, doubleClick: "autosize", responsive: true, showTips: false, typesetMath: false};
// Producers' phases are cool, consumers' warm and the driver's dull. Any other phase takes one of COLORS.
const PHASES = new Map(Object.entries({
  generate: "#3b7ddd", tools: "#1fa8b8", score: "#2fa36b", load: "#8e6bd1",
  inference: "#f0c24b", backward: "#e8833a", optimizer: "#d1495b",
  train: "#b4bcc8", start: "#d5dae1", evaluate: "#a9c3a0", checkpoint: "#5b6472", commit: "#8a6f56",
  publish_wait: "#d36fb0",
}));
const SMOOTH_FROM = 16; // points
const CROWDED = runs.length > COLORS.length; // so that a chart has no room for what lies behind a curve

const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const color = (index) => COLORS[index] ?? hue(index * 137.5); // the golden angle keeps neighbours apart
// Plotly reads some HTML in its labels, links included.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function hue(degrees) {
  const channel = (shift) => Math.round(140 + 85 * Math.cos(((degrees - shift) * Math.PI) / 180)).toString(16);
  return `#${[0, 120, 240].map(channel).join("")}`;
}

function layout({xaxis, yaxis, ...rest}) {
  const style = getComputedStyle(document.body);
  const [faint, line, card, text] = ["faint", "line", "card", "text"].map((name) => style.getPropertyValue(`--${name}`));
  const axis = {gridcolor: line, zeroline: false, automargin: true, ticklabelstandoff: 6};
  return {
    margin: {l: 8, r: 8, t: 8, b: 8},
    font: {family: style.fontFamily, size: 11, color: faint},
    paper_bgcolor: card,
    plot_bgcolor: card,
    hoverlabel: {bgcolor: card, bordercolor: line, font: {color: text}, namelength: -1},
    legend: {orientation: "h", x: 0, y: 1, yanchor: "bottom", tracegroupgap: 0},
    xaxis: {...axis, ...xaxis},
    yaxis: {...axis, ...yaxis},
    ...rest,
  };
}

function timeUnit(seconds) {
  return seconds > 3 * 3600 ? [3600, " h"] : seconds > 300 ? [60, " min"] : [1, " s"];
}

function smoothed(values) {
  const reach = Math.ceil(Math.sqrt(values.length) / 3);
  return values.map((_, at) => {
    const near = values.slice(Math.max(0, at - reach), at + reach + 1).filter((value) => value !== null);
    return near.length ? near.reduce((sum, value) => sum + value) / near.length : null;
  });
}

// A curve with standard errors: a band of one on each side. Hovering shows the unsmoothed value.
function withErrors(curve, common, format) {
  const {x, line} = common, isShort = x.length < SMOOTH_FROM;
  const shown = (values) => (isShort || !byId("smooth").checked ? values : smoothed(values));
  const edge = (sign) => ({
    ...common,
    y: shown(curve.values.map((value, at) => (value === null ? null : value + sign * (curve.errors[at] ?? 0)))),
    line: {width: 0},
    showlegend: false,
    hoverinfo: "skip",
    connectgaps: true,
  });
  const text = curve.errors.map((error, at) =>
    (error === null ? "" : ` ± ${format.endsWith("%") ? `${(100 * error).toFixed(1)}%` : error.toPrecision(2)}`) +
    (curve.counts ? ` (${curve.counts[at]} seed${curve.counts[at] === 1 ? "" : "s"})` : ""));
  const front = {...common, y: shown(curve.values), customdata: curve.values, text, hovertemplate: `%{customdata:${format}}%{text}`};
  if (isShort) Object.assign(front, {mode: "lines+markers", marker: {size: 5}});
  if (x.length === 1) front.error_y = {array: curve.errors, thickness: 1}; // a band needs two points
  return [edge(-1), {...edge(1), fill: "tonexty", fillcolor: `${line.color}28`}, front];
}

// One curve: the values, and behind them what smoothing or averaging hides. Hovering shows the unsmoothed value.
function traces(curve, common, format) {
  if (curve.errors) return withErrors(curve, common, format);
  const {x, line} = common;
  const behind = {...common, showlegend: false, hoverinfo: "skip"};
  const front = {...common, y: curve.values, customdata: curve.values, hovertemplate: `%{customdata:${format}}`};
  if (CROWDED && x.length >= SMOOTH_FROM) return [{...front, y: byId("smooth").checked ? smoothed(curve.values) : curve.values}];
  if (curve.lows) {
    const edge = {...behind, line: {width: 0.7, color: `${line.color}60`}, connectgaps: true};
    return [{...edge, y: curve.lows}, {...edge, y: curve.highs, fill: "tonexty", fillcolor: `${line.color}30`}, front];
  }
  if (x.length < SMOOTH_FROM) return [{...front, mode: "lines+markers", marker: {size: 5}}];
  if (!byId("smooth").checked) return [front];
  return [{...behind, y: curve.values, opacity: 0.3, line: {...line, width: 1}}, {...front, y: smoothed(curve.values)}];
}

// With one run a colour is a line of the chart. With several it is a run, and the lines differ in their dashes.
function drawChart(element, {lines, format}) {
  const axis = byId("axis").value, several = runs.length > 1;
  const found = runs.flatMap((run, runIndex) =>
    lines.map(([key, name], index) => ({run, runIndex, key, name, index})).filter(({key}) => Object.hasOwn(run.curves, key)));
  const last = Math.max(...found.map(({run, key}) => run.curves[key][axis].at(-1)));
  const [unit, ticksuffix] = axis === "seconds" ? timeUnit(last) : [1, ""];
  const data = found.flatMap(({run, runIndex, key, name, index}) => {
    const line = {color: color(several ? runIndex : index), dash: DASHES[several ? index % DASHES.length : 0], width: CROWDED ? 1 : 2};
    const label = [several && run.name, name].filter(Boolean).join(": ") || key, curve = run.curves[key];
    const x = curve[axis].map((value) => value / unit);
    return traces(curve, {x, line, name: plain(label), legendgroup: `${index}`, mode: "lines"}, format ? ".1%" : ".4~g");
  });
  // The runs' colours are beside their names, so a legend need only tell the lines apart.
  if (several) {
    for (const trace of data) trace.showlegend = false;
    data.push(...lines.map(([, name], index) => ({
      x: [null],
      y: [null],
      name: plain(name),
      legendgroup: `${index}`,
      mode: "lines",
      line: {color: "#7c8796", dash: DASHES[index % DASHES.length]},
    })));
  }
  const xaxis = {ticksuffix, showgrid: false, hoverformat: ",.6~r", dtick: axis === "steps" && last < 6 ? 1 : undefined};
  const yaxis = {tickformat: format, exponentformat: "power", minexponent: 4};
  const showlegend = lines.some(([, name]) => name);
  const hovermode = CROWDED ? "closest" : "x unified";
  Plotly.react(element, data, layout({xaxis, yaxis, showlegend, hovermode}), CONFIG);
}

function drawChosen() {
  const [option] = byId("stat").selectedOptions;
  byId("meaning").textContent = option.title;
  drawChart(byId("chosen"), {lines: [[option.value, ""]], format: ""});
}

function drawCharts() {
  for (const element of all("[data-chart]")) drawChart(element, JSON.parse(element.dataset.chart));
  if (byId("stat")) drawChosen();
}

function drawTimeline(element) {
  const {rows, phases, shown} = runs[element.dataset.run].timeline;
  const [unit, ticksuffix] = timeUnit(shown[1]);
  const data = phases.map(([name, spans], index) => ({
    type: "bar",
    orientation: "h",
    name: plain(name),
    y: spans.map(([row]) => row),
    base: spans.map(([, start]) => start / unit),
    x: spans.map(([, , seconds]) => seconds / unit),
    customdata: spans.map(([, , seconds]) => seconds),
    width: 0.7,
    marker: {color: PHASES.get(name) ?? color(index), line: {width: 0}},
    hovertemplate: "%{fullData.name}: %{customdata:.3~r} s<extra></extra>",
  }));
  element.style.height = `${90 + 26 * rows.length}px`;
  const yaxis = {
    tickvals: [...rows.keys()],
    ticktext: rows.map(plain),
    range: [rows.length - 0.5, -0.5],
    fixedrange: true,
    showgrid: false,
  };
  const xaxis = {ticksuffix, range: shown.map((seconds) => seconds / unit)};
  Plotly.react(element, data, layout({xaxis, yaxis, barmode: "overlay", showlegend: true}), CONFIG);
}

function draw() {
  drawCharts();
  all(".timeline").forEach(drawTimeline);
}

function showSample() {
  all(".sample").forEach((element, index) => (element.hidden = index !== byId("sample").selectedIndex));
}

all(".swatch").forEach((element) => (element.style.background = color(Number(element.dataset.series))));
byId("smooth").addEventListener("change", drawCharts);
byId("axis").addEventListener("change", drawCharts);
byId("stat")?.addEventListener("change", drawChosen);
byId("sample")?.addEventListener("change", showSample);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
showSample();
draw();
