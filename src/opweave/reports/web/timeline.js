// Bands of rows of spans on one time axis, painted on uPlot's canvas. reports/figures.py writes their data.

const PHASES = {
  forward: ["forward", COLOURS[0], "#fff"],
  input_grad: ["input gradient", COLOURS[1], "#fff"],
  weight_grad: ["weight gradient", COLOURS[2], "#000"],
  update: ["update", COLOURS[3], "#fff"],
  transfer: ["transfer", COLOURS[4], "#000"],
  other: ["other", COLOURS[6], "#000"],
};
const TITLE_HEIGHT = 26;
const FEWEST_LETTERS = 7;
const NARROWEST_VIEW = 1e-7; // Of the whole; times have nine digits.

// Gives each row its place, in CSS pixels.
function layOut(bands) {
  const count = bands.reduce((sum, band) => sum + band.rows.length, 0);
  const pitch = Math.max(14, Math.min(34, Math.floor(440 / count)));
  let top = 0;
  for (const band of bands) {
    Object.assign(band, { top, critical: new Set(band.critical) });
    band.end = band.ends.reduce((latest, end) => Math.max(latest, end), 0);
    top += TITLE_HEIGHT;
    for (const row of band.rows) {
      Object.assign(row, { band, top, height: pitch - 2 });
      top += pitch;
    }
  }
  return top + 4;
}

// The end of a name says most, and a few letters of it say nothing.
function fitted(context, text, width) {
  const full = context.measureText(text).width;
  if (full <= width) return text;
  for (let kept = Math.floor((text.length * width) / full); kept >= FEWEST_LETTERS; kept--) {
    if (context.measureText(`…${text.slice(-kept)}`).width <= width) return `…${text.slice(-kept)}`;
  }
  return "";
}

// Spans narrower than a pixel share its column, whose height shows how much of that time the row is busy.
function columnsOf(spans, band, at, stands) {
  const columns = new Map();
  for (const span of spans) {
    const [from, to] = [at(band.starts[span]), at(band.ends[span])];
    for (const x of new Set([Math.floor(from), Math.floor(to)])) {
      const share = Math.min(to, x + 1) - Math.max(from, x);
      const column = columns.get(x) ?? columns.set(x, { busy: 0, weight: 0 }).get(x);
      const weight = share + (stands(band, span) ? 1 : 0);
      column.busy += share;
      if (to - from >= 1 || !share) continue;
      column.critical ||= band.critical.has(span);
      if (weight > column.weight) Object.assign(column, { weight, span });
    }
  }
  return [...columns].filter(([, column]) => column.weight);
}

function paintRow(plot, row, stands) {
  const { ctx: context, bbox } = plot;
  const { band } = row;
  const { min, max } = plot.scales.x;
  const ratio = uPlot.pxRatio;
  const top = bbox.top + row.top * ratio;
  const mark = (row.height > 20 ? 5 : 3) * ratio;
  const height = row.height * ratio - (band.critical.size ? mark + ratio : 0);
  const at = (time) => bbox.left + ((Math.min(Math.max(time, min), max) - min) / (max - min)) * bbox.width;
  const ink = themed("ink");
  const visible = row.spans.filter((span) => band.ends[span] >= min && band.starts[span] <= max);

  function bar(span, left, width, tall, critical) {
    context.globalAlpha = stands(band, span) === false ? 0.15 : 1;
    context.fillStyle = PHASES[band.phases[span]][1];
    context.fillRect(left, top + height - tall, width > 4 * ratio ? width - ratio : width, tall);
    context.fillStyle = ink;
    if (critical) context.fillRect(left, top + height + ratio, width, mark);
  }

  for (const [x, { span, busy, critical }] of columnsOf(visible, band, at, stands)) {
    bar(span, x, 1, stands(band, span) ? height : Math.max(Math.round(Math.min(busy, 1) * height), ratio), critical);
  }
  for (const span of visible.filter((span) => at(band.ends[span]) - at(band.starts[span]) >= 1)) {
    const left = Math.round(at(band.starts[span]));
    const width = Math.round(at(band.ends[span])) - left;
    bar(span, left, width, height, band.critical.has(span));
    const label = width > 16 * ratio && height > 11 * ratio ? fitted(context, band.names[span], width - 7 * ratio) : "";
    context.fillStyle = PHASES[band.phases[span]][2];
    context.fillText(label, left + 3 * ratio, top + height / 2);
  }
  context.globalAlpha = 1;
}

function paint(plot, bands, stands) {
  const { ctx: context, bbox } = plot;
  const ratio = uPlot.pxRatio;
  context.save();
  Object.assign(context, { textAlign: "left", textBaseline: "middle" });
  for (const band of bands) {
    Object.assign(context, { font: `600 ${13 * ratio}px system-ui, sans-serif`, fillStyle: themed("ink") });
    context.fillText(`${band.title}: ${seconds(band.end)}`, 0, bbox.top + (band.top + TITLE_HEIGHT / 2) * ratio);
    context.font = `${11 * ratio}px system-ui, sans-serif`;
    for (const row of band.rows) {
      context.fillStyle = themed("faint");
      context.fillText(fitted(context, row.name, bbox.left - 8 * ratio), 0, bbox.top + (row.top + row.height / 2) * ratio);
      paintRow(plot, row, stands);
    }
  }
  context.restore();
}

function describe(row, time, slack) {
  const { band } = row;
  const within = (margin) => row.spans.find((span) => band.starts[span] - margin <= time && time <= band.ends[span] + margin);
  const span = within(0) ?? within(slack);
  if (span === undefined) return "";
  const facts = [
    PHASES[band.phases[span]][0],
    `${seconds(band.ends[span] - band.starts[span])} from ${seconds(band.starts[span], 5)}`,
    band.threads[span] > 1 ? `${band.threads[span]} threads` : row.name,
    band.bytes[span] && bytes(band.bytes[span]),
    band.critical.has(span) && "on the critical path",
  ];
  return `${band.names[span]}\n${facts.filter(Boolean).join(", ")}`;
}

function keyOf(bands) {
  const entry = (className, colour, text) => element("span", {}, element("i", { className, style: `background: ${colour}` }), text);
  const phases = Object.entries(PHASES).filter(([phase]) => bands.some((band) => band.phases.includes(phase)));
  const critical = bands.some((band) => band.critical.size) ? [entry("critical", "var(--ink)", "critical path")] : [];
  return element("div", { className: "key" }, ...phases.map(([, [text, colour]]) => entry("", colour, text)), ...critical);
}

function drawTimeline(section, { bands }) {
  const height = layOut(bands);
  const rows = bands.flatMap((band) => band.rows);
  const end = Math.max(...bands.map((band) => band.end)) || 1e-6;
  const tip = element("div", { className: "tip", hidden: true });
  const view = element("output");
  const search = element("input", { type: "search", placeholder: "Find an operator", ariaLabel: "Find an operator" });
  let wanted = "";
  const stands = (band, span) => (wanted ? band.names[span].toLowerCase().includes(wanted) : undefined);

  function move(factor, shift = 0, around = 0.5) {
    const { min, max } = plot.scales.x;
    const width = Math.min(Math.max((max - min) * factor, end * NARROWEST_VIEW), end);
    const first = Math.min(Math.max(min + (max - min - width) * around + shift * width, 0), end - width);
    plot.setScale("x", { min: first, max: first + width });
  }

  function point({ cursor, over, scales }) {
    const row = cursor.left >= 0 && rows.find((row) => row.top <= cursor.top && cursor.top <= row.top + row.height + 2);
    const pixel = (scales.x.max - scales.x.min) / over.clientWidth;
    tip.textContent = row ? describe(row, scales.x.min + cursor.left * pixel, 2 * pixel) : "";
    tip.hidden = !tip.textContent;
    const box = over.getBoundingClientRect();
    tip.style.left = `${Math.max(Math.min(box.left + cursor.left + 12, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${box.top + cursor.top + 18}px`;
  }

  const moves = { "Zoom in": [0.5], "Zoom out": [2], Earlier: [1, -0.5], Later: [1, 0.5], "Show all": [Infinity] };
  const buttons = Object.entries(moves).map(([text, how]) => element("button", { onclick: () => move(...how) }, text));
  const hint = "Drag, or scroll with Ctrl, to zoom.";
  section.append(element("div", { className: "controls" }, ...buttons, search, hint, view), keyOf(bands), tip);
  const showView = ({ scales: { x } }) => (view.textContent = `${seconds(x.max - x.min)} from ${seconds(x.min, 5)}`);
  const plot = plotIn(
    section,
    {
      height: height + 40,
      scales: { x: { time: false }, y: { range: [0, 1] } },
      axes: [timeAxis(), { size: LEFT_MARGIN, splits: () => [] }],
      series: [{}, { paths: () => null, points: { show: false } }],
      legend: { show: false },
      cursor: { y: false, points: { show: false } },
      hooks: { draw: [(own) => paint(own, bands, stands), showView], setCursor: [point], setScale: [followZoom] },
    },
    [[0, end], [0, 0]],
  );
  overTime.push(plot);
  search.oninput = () => {
    wanted = search.value.toLowerCase();
    plot.redraw(false);
  };
  const onWheel = (event) => {
    if (event.ctrlKey || event.metaKey) move(event.deltaY > 0 ? 1.25 : 0.8, 0, event.offsetX / plot.over.clientWidth);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) move(1, event.deltaX / plot.over.clientWidth);
    else return;
    event.preventDefault();
  };
  plot.over.addEventListener("wheel", onWheel, { passive: false });
}
