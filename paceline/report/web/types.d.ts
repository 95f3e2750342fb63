// The JSON that paceline/report/page.py puts in the page, and the part of Plotly that the page uses.

interface ReportData {
  plots: Plot[];
  runs: Run[];
}

interface Plot {
  section: "learning" | "health" | "speed";
  title: string;
  note: string;
  series: Series[];
  hasLegend: boolean;
  /** Whether a click on it shows the held-out questions, and not a step's answers. */
  isHeldOut: boolean;
  marksKeptSteps: boolean;
}

interface Series {
  kind: "line" | "bar";
  label: string;
  /** Its position in the lists of styles.js. */
  style: number;
  /** The position of its run in `ReportData.runs`. */
  run: number;
  x: number[];
  y: number[];
  /** The ends of its interval at each x. */
  low?: number[];
  high?: number[];
}

interface Run {
  label: string;
  /** The names of the reward functions that decide whether an answer is right. */
  judges: string[];
  /** The number of steps that the run has taken, of which `steps` are kept. */
  stepCount: number;
  promptsPerStep: number;
  steps: Step[];
  heldOut: HeldOut | null;
}

interface Step {
  step: number;
  /** Says if the reward moved at this step. */
  note: string;
  reward: number | null;
  /** The number of answers in the step's file, including those that `groups` leaves out. */
  answers: number;
  groups: Group[];
}

interface HeldOut {
  /** The first and the last version that were evaluated, or the only one. */
  versions: number[];
  /** These count all the questions, including those that `groups` leaves out. */
  counts: { source: string | null; outcome: string; count: number }[];
  /** The number of the last evaluation's questions that the first did not have. */
  unpaired: number;
  groups: Group[];
}

interface Group {
  ticket: number;
  question: string;
  /** The whole prompt with its chat template, unless that is the question itself. */
  prompt: string | null;
  source: string | null;
  /** The gold answer. */
  answer: string | null;
  episodes: Episode[];
  /** In training: the number of answers, including those that `episodes` leaves out. */
  size?: number;
  /** In training: the step that it belongs to. selection.js adds this. */
  step?: number;
  /** For a held-out question: what training did to it, such as "fixed". */
  outcome?: string;
}

interface Episode {
  text: string;
  /** A conversation has these in place of a text. */
  parts?: { kind: string; label: string; text: string }[];
  finish: string;
  reward: number | null;
  rewards: Record<string, number | null>;
  advantage: number | null;
  isRight: boolean | null;
  tokens: number;
  version: number | null;
  /** The reward functions whose call failed. */
  failed?: string[];
  teacherKl?: number | null;
  /** For a held-out question with several answers: how many it had, and how many were right. */
  samples?: number;
  rightSamples?: number;
}

/** What the reader has chosen. It is kept in the address, where an empty text stands for the default. */
interface View {
  run: string;
  /** A step's number, "all" or "held-out". */
  step: string;
  filter: string;
  source: string;
  sort: string;
  search: string;
  /** "questions", if the search is not in the answers. */
  within: string;
}

interface PlotlyClick {
  event: MouseEvent;
  points: { x: number; data: { meta: number }; bbox?: { y0: number; y1: number } }[];
}

interface PlotlyArea extends HTMLElement {
  on(name: "plotly_click", listener: (click: PlotlyClick) => void): void;
}

declare const Plotly: {
  newPlot(area: HTMLElement, traces: object[], layout: object, config: object): Promise<PlotlyArea>;
  restyle(area: HTMLElement, changes: object, traces: number[]): Promise<unknown>;
  relayout(area: HTMLElement, changes: object): Promise<unknown>;
  purge(area: Element): void;
};
