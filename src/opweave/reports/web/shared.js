// What the figures share: units, colours, and plots that keep to their section's width.

const FONT = "12px system-ui, sans-serif";
const LEFT_MARGIN = 130; // The same in every plot, so that time axes line up.
// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS = ["#0072b2", "#d55e00", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#999999", "#7a5195"];
const overTime = []; // Plots that zoom together.

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const number = (value, digits = 3) =>
  value.toLocaleString("en", Math.abs(value) < 10 ** digits ? { maximumSignificantDigits: digits } : { maximumFractionDigits: 0 });

function withUnit(value, units, digits) {
  const [size, name] = units.find(([size]) => Math.abs(value) >= size) ?? units.at(-1);
  return value ? `${number(value / size, digits)} ${name}` : "0";
}

const seconds = (value, digits) => withUnit(value, [[1, "s"], [1e-3, "ms"], [1e-6, "us"]], digits);
const bytes = (value) => withUnit(value, [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]]);

// Text is only ever appended, never parsed.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function axis(options) {
  const rule = { stroke: () => themed("rule"), width: 1 };
  return { stroke: () => themed("faint"), font: FONT, labelFont: FONT, grid: rule, ticks: rule, ...options };
}

const timeAxis = () => axis({ space: 90, size: 32, values: (_, ticks) => ticks.map((tick) => seconds(tick, 8)) });

function followZoom(source, key) {
  const { min, max } = source.scales.x;
  for (const plot of key === "x" ? overTime : []) {
    if (plot.scales.x.min !== min || plot.scales.x.max !== max) plot.setScale("x", { min, max });
  }
}

function plotIn(section, options, data) {
  const plot = new uPlot({ width: section.clientWidth, padding: [8, 28, 0, 0], ...options }, data, section);
  new ResizeObserver(() => {
    if (plot.width !== section.clientWidth) plot.setSize({ width: section.clientWidth, height: plot.height });
  }).observe(section);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(false, true));
  return plot;
}

function drawFigures() {
  JSON.parse(document.getElementById("figures").textContent).forEach((figure, index) => {
    (figure.kind === "timeline" ? drawTimeline : drawChart)(document.getElementById(`figure-${index}`), figure);
  });
}
