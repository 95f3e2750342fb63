// Draws the plots and the browser of episodes. Text enters the page only through textContent, so it is never markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const HELD_OUT = "held-out";
const FILTERS = {
  "All": () => true,
  "Pushed up, or improved": (episode) => episode.lead > 0,
  "Pushed down, or worse": (episode) => episode.lead < 0,
  "Cut off": (episode) => ["length", "turns", "timeout"].includes(episode.finish),
  "Unscored": (episode) => episode.reward === null,
};
const ENDINGS = { length: "cut off", turns: "out of turns", timeout: "its call timed out", fault: "the environment failed" };

function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  if (text !== undefined) element.textContent = text;
  return element;
}

const number = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));

function drawPlots() {
  const areas = data.plots.map((plot) => {
    const figure = add(byId("plots"), "figure");
    add(figure, "h3", "", plot.title);
    return add(figure, "div", "plot");
  });
  data.plots.forEach(({ traces }, index) => {
    const lastStep = Math.max(...traces.map((trace) => Math.max(...trace.x)));
    const grid = { gridcolor: "#eceef2", zerolinecolor: "#d5d9e0", automargin: true };
    const layout = {
      margin: { l: 36, r: 8, t: 10, b: 34 },
      font: { family: "system-ui, sans-serif", size: 11, color: "#5b6472" },
      xaxis: { ...grid, title: { text: "step", standoff: 4 }, dtick: lastStep < 6 ? 1 : undefined },
      yaxis: { ...grid, rangemode: "tozero", exponentformat: "e" },
      showlegend: traces.filter((trace) => trace.showlegend !== false).length > 1,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      barmode: "stack",
      bargap: lastStep > 60 ? 0 : 0.15,
      hovermode: "x unified",
    };
    Plotly.newPlot(areas[index], traces.map((trace) => ({ ...trace, cliponaxis: false })), layout, { responsive: true, displayModeBar: false });
  });
}

// Returns the groups of the chosen run and step. Each episode gets a `lead`, which decides its colour: its advantage, or
// for a held-out answer the reward that it gained over the answer from before training.
function chosenGroups() {
  const run = data.runs[byId("run").value];
  const step = byId("step").value;
  const groups = (step === HELD_OUT ? run.heldOut : run.steps.find((one) => String(one.step) === step))?.groups ?? [];
  return groups.map(({ prompt, size, episodes }) => {
    if (step !== HELD_OUT) return { prompt, size, episodes: episodes.map((one) => ({ ...one, lead: one.advantage })) };
    const [before, after] = episodes;
    const [first, last] = run.heldOut.versions;
    const lead = before.reward === null || after.reward === null ? 0 : after.reward - before.reward;
    return { prompt, paired: true, episodes: [{ ...before, title: `Step ${first}` }, { ...after, lead, title: `Step ${last}` }] };
  });
}

function drawEpisode(parent, episode) {
  const card = add(parent, "div", `answer ${episode.lead > 0 ? "up" : episode.lead < 0 ? "down" : ""}`);
  const facts = add(card, "p", "facts");
  add(facts, "b", "", `${episode.title ? `${episode.title}: ` : ""}reward ${number(episode.reward)}`);
  const details = [];
  if (episode.advantage !== null) details.push(`advantage ${number(episode.advantage)}`);
  const rewards = Object.entries(episode.rewards);
  if (rewards.length > 1) details.push(...rewards.map(([name, value]) => `${name} ${number(value)}`));
  details.push(`${episode.tokens} tokens${ENDINGS[episode.finish] ? `, ${ENDINGS[episode.finish]}` : ""}`);
  add(facts, "span", "", details.join(" · "));
  if (!episode.parts) add(card, "pre", "", episode.text);
  for (const { kind, label, text } of episode.parts ?? []) {
    const part = add(card, "div", `part ${kind}`);
    add(part, "span", "speaker", label);
    add(part, "pre", "", text);
  }
}

const allText = (episode) => episode.parts?.map(({ label, text }) => `${label} ${text}`).join("\n") ?? episode.text;

function drawGroups() {
  const groups = chosenGroups();
  const passes = FILTERS[byId("filter").value];
  const words = byId("search").value.toLowerCase();
  const holds = (text) => text.toLowerCase().includes(words);
  byId("groups").replaceChildren();
  for (const { prompt, size, episodes, paired } of groups) {
    const found = episodes.filter((episode) => passes(episode) && (holds(prompt) || holds(allText(episode))));
    if (!found.length) continue;
    const group = add(byId("groups"), "article", "group");
    add(group, "pre", "prompt", prompt);
    if (size > episodes.length) add(group, "p", "facts", `Of ${size} answers, the ${episodes.length} with the strongest advantages are shown.`);
    const answers = add(group, "div", "answers");
    (paired ? episodes : found).forEach((episode) => drawEpisode(answers, episode));
  }
  const shown = byId("groups").children.length;
  byId("count").textContent = `${shown} of the ${groups.length} prompts in this excerpt are shown. The run folder has every episode.`;
}

function listSteps() {
  const run = data.runs[byId("run").value];
  byId("step").replaceChildren(
    ...run.steps.map(({ step }) => new Option(`Step ${step}`, step)).reverse(),
    ...(run.heldOut ? [new Option("Held-out, before and after", HELD_OUT)] : []),
  );
  drawGroups();
}

byId("run").append(...data.runs.map((run, index) => new Option(run.name, index)));
byId("filter").append(...Object.keys(FILTERS).map((name) => new Option(name)));
byId("run").addEventListener("input", listSteps);
for (const id of ["step", "filter", "search"]) byId(id).addEventListener("input", drawGroups);
listSteps();
drawPlots();
