// Draws the plots. Their legends are the page's own buttons, since Plotly's clip long labels and take no keyboard.
import { currentView, go } from "report/address.js";
import { data } from "report/data.js";
import { add, byId, jumpTo } from "report/dom.js";
import { HELD_OUT, scopeOf } from "report/selection.js";
import { swatch } from "report/styles.js";
import { layoutOf, stepMarks, tracesOf } from "report/traces.js";
import { figure } from "report/words.js";
/** @import { Scope } from "report/selection.js" */

const CONFIG = { responsive: true, displayModeBar: false, showTips: false };

/** @type {Set<HTMLElement>} The drawn plots that mark the kept steps. */
const markedAreas = new Set();
let markedFor = "";

/** Lays out all the figures at once, and then draws one plot at a time, so that the page responds meanwhile. */
export async function drawPlots() {
  markedAreas.clear();
  for (const area of document.querySelectorAll(".plot")) Plotly.purge(area);
  for (const grid of document.querySelectorAll(".plots")) grid.replaceChildren();
  const areas = data.plots.map(addFigure);
  for (const [index, plot] of data.plots.entries()) {
    await new Promise((resolve) => setTimeout(resolve));
    // A change of the colour scheme has begun the drawing again.
    if (!areas[index].isConnected) return;
    const layout = { ...layoutOf(plot), shapes: plot.marksKeptSteps ? marksOf(scopeOf(currentView())) : [] };
    const area = await Plotly.newPlot(areas[index], plot.series.flatMap(tracesOf), layout, CONFIG);
    area.on("plotly_click", (click) => showAnswersAt(plot, area, click));
    area.parentElement?.removeAttribute("inert");
    if (plot.marksKeptSteps) markedAreas.add(area);
  }
}

/** @param {View} view */
export function markSteps(view) {
  const scope = scopeOf(view);
  if (markedFor === `${scope.runIndex} ${scope.key}`) return;
  markedFor = `${scope.runIndex} ${scope.key}`;
  for (const area of markedAreas) Plotly.relayout(area, { shapes: marksOf(scope) });
}

/** @param {Scope} scope */
function marksOf({ run, steps }) {
  return stepMarks(run.steps.map(({ step }) => step), steps.length === 1 ? steps[0].step : null);
}

/**
 * Adds a plot's title, legend and note to its section, and returns the element to draw it in.
 * @param {Plot} plot
 */
function addFigure(plot) {
  const isWide = plot.series.some((series) => series.kind === "bar");
  const card = add(byId(`${plot.section}-plots`), "figure", isWide ? "wide" : "");
  // Its legend can be used only once the plot is drawn.
  card.inert = true;
  add(card, "h3", "", plot.title);
  const legend = add(card, "div", "legend");
  const area = add(card, "div", "plot");
  area.setAttribute("role", "img");
  area.setAttribute("aria-label", plot.series.map(inWords).join(" "));
  if (plot.hasLegend) fillLegend(legend, plot, area);
  if (plot.marksKeptSteps) add(card, "figcaption", "", "Click for a step's answers. Ticks mark kept steps.");
  if (plot.note) add(card, "figcaption", "", plot.note);
  return area;
}

/** @param {Series} series */
function inWords({ label, x, y }) {
  const at = (/** @type {number} */ index) => `${figure(y[index])} at step ${x[index]}`;
  return `${label}: from ${at(0)} to ${at(x.length - 1)}.`;
}

/**
 * Adds a button for each series, which hides it or shows it again.
 * @param {HTMLElement} legend
 * @param {Plot} plot
 * @param {HTMLElement} area
 */
function fillLegend(legend, plot, area) {
  let traceCount = 0;
  for (const series of plot.series) {
    const traces = tracesOf(series).map(() => traceCount++);
    const button = add(legend, "button");
    button.append(swatch(series), series.label);
    button.setAttribute("aria-pressed", "true");
    button.addEventListener("click", () => {
      const visible = button.getAttribute("aria-pressed") !== "true";
      button.setAttribute("aria-pressed", String(visible));
      Plotly.restyle(area, { visible }, traces);
    });
  }
}

/**
 * Shows the answers behind a click. Each line has a point at the clicked step, and the nearest decides the run.
 * @param {Plot} plot
 * @param {HTMLElement} area
 * @param {PlotlyClick} click
 */
function showAnswersAt(plot, area, { event, points }) {
  // Plotly places a point's box relative to the nearest positioned ancestor.
  const clickY = event.clientY - (area.offsetParent ?? area).getBoundingClientRect().top;
  const distances = points.map(({ bbox }) => Math.abs((bbox ? (bbox.y0 + bbox.y1) / 2 : 0) - clickY));
  const point = points[Math.max(0, distances.indexOf(Math.min(...distances)))];
  const run = data.runs.length > 1 ? String(point.data.meta) : "";
  const step = plot.isHeldOut || point.x === 0 ? HELD_OUT : String(point.x);
  go({ run, step, filter: "", source: "", search: "" });
  jumpTo("answers");
}
