// The page is whole without this. It adds the values under the pointer, and enlarges an image.
"use strict";
const box = document.getElementById("reading");
const whole = (number) => number.toLocaleString("en");

function describe(line, [, first, last, mean, lowest, highest, highestAt]) {
  const row = document.createElement("div");
  const name = row.appendChild(document.createElement("bdi"));
  name.className = `run ${line.classList[0]}`;
  name.textContent = line.dataset.name;
  row.append(
    first === last
      ? ` ${mean} at update ${whole(first)}`
      : ` mean ${mean} over ${whole(first)} to ${whole(last)}; from ${lowest} up to ${highest} at ${whole(highestAt)}`,
  );
  return row;
}

for (const svg of document.querySelectorAll(".chart svg")) {
  let lines;
  svg.addEventListener("pointermove", (event) => {
    lines ??= [...svg.querySelectorAll("[data-readings]")]
      .map((line) => [line, JSON.parse(line.dataset.readings)])
      .filter(([, readings]) => readings.length);
    if (!lines.length) return;
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const nearer = (one, other) => (Math.abs(other[0] - x) < Math.abs(one[0] - x) ? other : one);
    const nearest = lines.map(([, readings]) => readings.reduce(nearer));
    svg.querySelector(".pointer").setAttribute("transform", `translate(${nearest.reduce(nearer)[0]})`);
    box.replaceChildren(...lines.map(([line], index) => describe(line, nearest[index])));
    box.hidden = false;
    box.style.left = "0";
    const { clientWidth, clientHeight } = document.documentElement;
    box.style.left = `${Math.max(0, Math.min(event.clientX + 14, clientWidth - box.offsetWidth - 4))}px`;
    box.style.top = `${Math.max(0, Math.min(event.clientY + 18, clientHeight - box.offsetHeight - 4))}px`;
  });
  svg.addEventListener("pointerleave", () => (box.hidden = true));
}

for (const image of document.querySelectorAll(".samples img")) {
  image.addEventListener("click", () => image.classList.toggle("large"));
}
for (const row of document.querySelectorAll(".samples")) {
  addEventListener("load", () => (row.scrollLeft = row.scrollWidth)); // The newest are at the end.
}
