// Makes elements. Text enters the page only as text nodes, so it is never read as markup.

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`page.html has no element with the id ${id}.`);
  return element;
}

/**
 * Appends a new element to `parent`, and returns it.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Element} parent
 * @param {Tag} tag
 */
export function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  element.textContent = text;
  return element;
}

/**
 * Appends a block of text, in which whatever matches `pattern` is highlighted.
 * @param {Element} parent
 * @param {string} className
 * @param {string} text
 * @param {RegExp | null} pattern It has one capturing group, which is all of it.
 */
export function addText(parent, className, text, pattern) {
  const block = add(parent, "pre", className);
  const pieces = pattern ? text.split(pattern) : [text];
  pieces.forEach((piece, index) => {
    const isMatch = index % 2 === 1;
    if (isMatch) add(block, "mark", "", piece);
    else block.append(piece);
  });
  return block;
}

/**
 * Scrolls to a section, and moves the keyboard's focus there too.
 * @param {string} id
 */
export function jumpTo(id) {
  byId(id).focus({ preventScroll: true });
  byId(id).scrollIntoView();
}
