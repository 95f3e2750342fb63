// Gives each series a colour, and also a dash or a hatching, so that none is known by its colour alone.

const DASHES = ["", "7,3", "2,3", "10,3,2,3", "14,4", "7,3,2,3,2,3", "1,5", "4,2"];
/** Each of Plotly's hatchings, with a path that draws it in a legend's swatch. */
const HATCHINGS = [
  { shape: "", path: "" },
  { shape: "x", path: "M2 12L14 0M14 12L26 0M2 0L14 12M14 0L26 12" },
  { shape: "/", path: "M0 12L12 0M8 12L20 0M16 12L28 0" },
  { shape: "-", path: "M0 4H28M0 8H28" },
  { shape: "\\", path: "M0 0L12 12M8 0L20 12M16 0L28 12" },
  { shape: "|", path: "M5 0V12M11 0V12M17 0V12M23 0V12" },
  { shape: ".", path: "M4 6h2M10 6h2M16 6h2M22 6h2" },
];

/**
 * Returns one of the colours in page.css, which has a light and a dark set.
 * @param {string} name
 */
export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** @param {Series} series */
export function lineStyle({ style }) {
  const dash = DASHES[style].replace(/\d+/g, "$&px") || "solid";
  return { color: colour(`series-${style}`), dash, width: 2 };
}

/** @param {Series} series */
export function barStyle({ style }) {
  const color = colour(`series-${style}`);
  const pattern = { shape: HATCHINGS[style].shape, bgcolor: color, fgcolor: colour("card"), size: 7, solidity: 0.2 };
  return { color, pattern, line: { width: 0 } };
}

/**
 * Returns a small picture of a series' line or bar, for its legend.
 * @param {Pick<Series, "kind" | "style">} series
 */
export function swatch({ kind, style }) {
  const picture = svg("svg", { width: "28", height: "12", "aria-hidden": "true" });
  const paint = `var(--series-${style})`;
  if (kind === "bar") {
    picture.append(svg("rect", { width: "28", height: "12", fill: paint }));
    picture.append(svg("path", { d: HATCHINGS[style].path, stroke: "var(--card)" }));
  } else {
    picture.append(
      svg("path", { d: "M0 6H28", stroke: paint, "stroke-width": "3", "stroke-dasharray": DASHES[style] }),
    );
  }
  return picture;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 */
function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
