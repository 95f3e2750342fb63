// Writes numbers for people to read.

/** @param {number | null} value */
export function figure(value) {
  return value === null ? "none" : String(Number(value.toPrecision(3)));
}

/** @param {number} count */
export function whole(count) {
  return count.toLocaleString("en");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number | null} version */
export function when(version) {
  return version ? `after step ${version}` : "before training";
}

/** @param {string} text */
export function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
