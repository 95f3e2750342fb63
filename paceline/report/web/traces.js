// Describes a plot in Plotly's terms.
import { barStyle, colour, lineStyle } from "report/styles.js";

/** A line with fewer points than this has a marker on each. */
const MARKERS_BELOW = 40;
const LONGEST_HOVER_LABEL = 40;

/**
 * Returns the traces of one series: its line or its bars, after the band of its interval if it has one.
 * @param {Series} series
 * @returns {object[]}
 */
export function tracesOf(series) {
  const { x, y, low, high } = series;
  // Plotly reads tags and entities in a name as markup.
  const name = series.label.slice(0, LONGEST_HOVER_LABEL).replaceAll("&", "&amp;").replaceAll("<", "&lt;");
  const common = { x, y, name, meta: series.run, cliponaxis: false };
  if (series.kind === "bar") return [{ ...common, ...barSpans(x), type: "bar", marker: barStyle(series) }];
  const line = { ...common, line: lineStyle(series), mode: x.length < MARKERS_BELOW ? "lines+markers" : "lines" };
  if (!low || !high || low.length !== x.length) return [line];
  const withInterval = {
    ...line,
    customdata: low.map((value, index) => [value, high[index]]),
    hovertemplate: "%{y:.3f} (%{customdata[0]:.3f} to %{customdata[1]:.3f})",
    // A band needs two points to be seen, and a run may have had only one evaluation.
    error_y: {
      visible: x.length < MARKERS_BELOW,
      array: high.map((value, index) => value - y[index]),
      arrayminus: low.map((value, index) => y[index] - value),
      color: line.line.color,
      thickness: 1,
    },
  };
  const band = {
    x: [...x, ...x.toReversed()],
    y: [...low, ...high.toReversed()],
    fill: "toself",
    fillcolor: line.line.color,
    opacity: 0.15,
    mode: "none",
    hoverinfo: "skip",
  };
  return [band, withInterval];
}

/**
 * A bar may be the mean of several steps, and then lies at the last of them. It is made to cover them all.
 * @param {number[]} x
 */
function barSpans(x) {
  const gap = x.length < MARKERS_BELOW ? 0.15 : 0;
  const steps = x.map((step, index) => step - (index ? x[index - 1] : Math.min(0, step - 1)));
  return { width: steps.map((count) => count - gap), offset: steps.map((count) => 0.5 - count + gap / 2) };
}

/** @param {Plot} plot */
export function layoutOf({ series }) {
  const isLarge = series.some(({ y }) => y.some((value) => value >= 10_000));
  const lastStep = Math.max(...series.map(({ x }) => x[x.length - 1]));
  // A finger that is dragged over a plot means to scroll the page.
  const hasTouch = matchMedia("(any-pointer: coarse)").matches;
  const axis = { gridcolor: colour("grid"), zerolinecolor: colour("border"), automargin: true, fixedrange: hasTouch };
  return {
    margin: { l: 36, r: 14, t: 10, b: 34 },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { family: "system-ui, sans-serif", size: 12, color: colour("muted") },
    xaxis: {
      ...axis,
      title: { text: "step", standoff: 4 },
      dtick: lastStep < 6 ? 1 : undefined,
      range: lastStep === 0 ? [-0.2, 1] : undefined,
      tickformat: "d",
    },
    yaxis: { ...axis, rangemode: "tozero", exponentformat: isLarge ? "SI" : "e" },
    showlegend: false,
    barmode: "stack",
    dragmode: hasTouch ? false : "zoom",
    hovermode: "x unified",
    // A click anywhere in the plot then finds the nearest step.
    hoverdistance: -1,
    hoverlabel: { namelength: -1, font: { color: colour("text") } },
  };
}

/**
 * Returns a tick for each kept step, and a line at the step whose answers are shown.
 * @param {number[]} kept
 * @param {number | null} shown
 */
export function stepMarks(kept, shown) {
  /** @type {(step: number, height: number, dash: string) => object} */
  const mark = (step, height, dash) => {
    const line = { color: colour("muted"), width: 1, dash };
    return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: height, line };
  };
  return kept.map((step) => step === shown ? mark(step, 1, "dot") : mark(step, 0.04, "solid"));
}
