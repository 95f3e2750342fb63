import { byId } from "report/dom.js";

/** @type {ReportData} */
export const data = JSON.parse(byId("data").textContent ?? "");
