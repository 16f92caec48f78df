// Lines over threads, workers or time. reports/figures.py writes their data.

function drawChart(section, { axes: [across, up], places, series }) {
  const timed = across === "seconds";
  const show = (name) => (_, value) => (value == null ? "" : ({ seconds, bytes }[name] ?? number)(value));
  const highest = (role) =>
    series.filter((own) => own.role === role).flatMap((own) => own.values).reduce((most, value) => Math.max(most, value), 0);
  const top = 1.05 * Math.max(highest("line"), highest("bound"), Math.min(highest("reference"), 1.6 * highest("line")));
  const bounds = series.flatMap((own, index) => (own.role === "bound" ? [index + 1] : []));
  let references = 0;
  const style = ({ role }, index) => {
    if (role === "bound") return { stroke: "transparent", class: "bound", points: { show: false } };
    if (role === "reference") {
      return { stroke: () => themed("faint"), dash: references++ ? [2, 4] : [8, 5], points: { show: false } };
    }
    const stroke = COLOURS[index % COLOURS.length];
    const paths = timed ? uPlot.paths.stepped({ align: 1 }) : uPlot.paths.linear();
    return { stroke, width: 2, paths, points: { show: !timed && places.length <= 64, size: 6, fill: stroke } };
  };
  const powers = (base, factors) => Array.from({ length: 50 }, (_, power) => factors.map((factor) => factor * base ** power)).flat();
  const lone = places.length === 1;
  const plot = plotIn(
    section,
    {
      height: timed ? 200 : 320,
      scales: { x: { time: false, range: (_, min, max) => [min - lone, max + lone] }, y: { range: [0, top] } },
      axes: [
        timed ? timeAxis() : axis({ label: across, size: 30, incrs: powers(10, [1, 2, 5]) }),
        up === "bytes"
          ? axis({ size: LEFT_MARGIN, incrs: powers(2, [1]), values: (_, ticks) => ticks.map(bytes) })
          : axis({ label: up, size: LEFT_MARGIN - 30, values: (_, ticks) => ticks.map((tick) => number(tick)) }),
      ],
      series: [
        { label: timed ? "time" : across, value: show(across) },
        ...series.map((own, index) => ({ label: own.name, value: show(up), spanGaps: true, ...style(own, index) })),
      ],
      bands: bounds.length ? [{ series: bounds.reverse(), fill: `${COLOURS[0]}30` }] : [],
      legend: { markers: { dash: (own, index) => ["solid", "dotted", "dashed"][Math.min((own.series[index].dash?.[0] ?? 0) / 2, 2)] } },
      cursor: { y: false },
      hooks: { setScale: timed ? [followZoom] : [] },
    },
    [places, ...series.map((own) => own.values)],
  );
  if (timed) overTime.push(plot);
}
