// Starts the page.
import { currentView, followView, go } from "report/address.js";
import { drawAnswers } from "report/answers.js";
import { listenToControls } from "report/controls.js";
import { data } from "report/data.js";
import { byId, jumpTo } from "report/dom.js";
import { drawPlots, markSteps } from "report/plots.js";
import { HELD_OUT } from "report/selection.js";
import { swatch } from "report/styles.js";

// These are buttons and not links, since a link to a section would replace the view in the address.
for (const button of document.querySelectorAll("[data-section]")) {
  button.addEventListener("click", () => jumpTo(button.getAttribute("data-section") ?? ""));
}
byId("to-training").addEventListener("click", () => {
  if (currentView().step === HELD_OUT) go({ step: "", search: "" });
});
byId("to-held-out").hidden = !data.runs.some((run) => run.heldOut);
byId("to-held-out").addEventListener("click", () => go({ step: HELD_OUT, search: "" }));
document.querySelectorAll(".run-label").forEach((label, style) => label.prepend(swatch({ kind: "line", style })));

listenToControls();
followView(drawAnswers);
drawPlots();
followView(markSteps);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawPlots);

// A link to a view leads to its answers. After a reload or Back, the browser restores the reader's own position.
const [navigation] = /** @type {PerformanceNavigationTiming[]} */ (performance.getEntriesByType("navigation"));
if (location.hash && navigation?.type === "navigate") jumpTo("answers");
