// The page is complete without this script, which shows the values under the pointer and enlarges images.
"use strict";

// The tooltip's distances from the pointer and from the window's edges, in pixels.
const TOOLTIP_OFFSET_X = 14;
const TOOLTIP_OFFSET_Y = 18;
const WINDOW_MARGIN = 4;

const tooltip = document.getElementById("reading");

function withCommas(number) {
  return number.toLocaleString("en");
}

// Name the numbers of one bin of steps. Only a bin of several steps has the last three.
function parseReading([x, firstStep, lastStep, mean, lowest, highest, stepOfHighest]) {
  return { x, firstStep, lastStep, mean, lowest, highest, stepOfHighest };
}

// Return the chart's lines that have any value, each with its SVG element and its readings.
function readLines(chart) {
  const lines = [];
  for (const element of chart.querySelectorAll("[data-readings]")) {
    const readings = JSON.parse(element.dataset.readings).map(parseReading);
    if (readings.length > 0) {
      lines.push({ element, readings });
    }
  }
  return lines;
}

function nearestReading(readings, x) {
  let nearest = readings[0];
  for (const reading of readings) {
    if (Math.abs(reading.x - x) < Math.abs(nearest.x - x)) {
      nearest = reading;
    }
  }
  return nearest;
}

function describeReading(reading) {
  if (reading.firstStep === reading.lastStep) {
    return `${reading.mean} at update ${withCommas(reading.firstStep)}`;
  }
  const steps = `${withCommas(reading.firstStep)} to ${withCommas(reading.lastStep)}`;
  const range = `from ${reading.lowest} up to ${reading.highest} at ${withCommas(reading.stepOfHighest)}`;
  return `mean ${reading.mean} over ${steps}; ${range}`;
}

// Build one row of the tooltip. A run's name is set as text, never as HTML, since it may hold anything.
function tooltipRow(lineElement, reading) {
  const colourClass = lineElement.classList[0];
  const name = document.createElement("bdi");
  name.className = `run ${colourClass}`;
  name.textContent = lineElement.dataset.name;

  const row = document.createElement("div");
  row.append(name, ` ${describeReading(reading)}`);
  return row;
}

// Put the tooltip beside the pointer, but inside the window.
function placeTooltip(event) {
  // Near the right edge the tooltip would wrap, so it is measured at the left edge.
  tooltip.style.left = "0";
  const { clientWidth, clientHeight } = document.documentElement;

  const maxLeft = clientWidth - tooltip.offsetWidth - WINDOW_MARGIN;
  const left = Math.min(event.clientX + TOOLTIP_OFFSET_X, maxLeft);
  tooltip.style.left = `${Math.max(0, left)}px`;

  const maxTop = clientHeight - tooltip.offsetHeight - WINDOW_MARGIN;
  const top = Math.min(event.clientY + TOOLTIP_OFFSET_Y, maxTop);
  tooltip.style.top = `${Math.max(0, top)}px`;
}

// Show each line's reading that is nearest to the pointer, and move the chart's rule to the nearest of those.
function showReadings(chart, lines, event) {
  const pointer = new DOMPoint(event.clientX, event.clientY);
  const { x } = pointer.matrixTransform(chart.getScreenCTM().inverse());
  const readings = lines.map((line) => nearestReading(line.readings, x));

  const ruleX = nearestReading(readings, x).x;
  chart.querySelector(".pointer").setAttribute("transform", `translate(${ruleX})`);

  const rows = lines.map((line, index) => tooltipRow(line.element, readings[index]));
  tooltip.replaceChildren(...rows);
  tooltip.hidden = false;
  placeTooltip(event);
}

for (const chart of document.querySelectorAll(".chart svg")) {
  let lines; // The readings are parsed on first use, since most charts are never pointed at.
  chart.addEventListener("pointermove", (event) => {
    lines ??= readLines(chart);
    if (lines.length > 0) {
      showReadings(chart, lines, event);
    }
  });
  chart.addEventListener("pointerleave", () => {
    tooltip.hidden = true;
  });
}

for (const image of document.querySelectorAll(".samples img")) {
  image.addEventListener("click", () => image.classList.toggle("large"));
}

// The newest samples are at the end of their row.
addEventListener("load", () => {
  for (const row of document.querySelectorAll(".samples")) {
    row.scrollLeft = row.scrollWidth;
  }
});
