// The script of episodes.html. It draws the plots, ties them to the videos, and keeps the marks.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const one = (selector, within = document) => within.querySelector(selector);
const opened = () => one(".episode:target");
const short = (value) => String(Number(value.toPrecision(3)));

function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// Each episode's plots, by its number. An unreadable episode has none.
const plots = new Map(
  all(".episode > script").map((data) => [data.parentNode.id.replace("episode-", ""), JSON.parse(data.textContent)]),
);

function decoded(panel, kind) {
  const bytes = new DataView(Uint8Array.from(atob(panel.curves[kind]), (letter) => letter.charCodeAt(0)).buffer);
  const value = (_, at) => panel.low + (bytes.getUint16(2 * at, true) / 65535) * (panel.high - panel.low);
  return Array.from({ length: bytes.byteLength / 2 }, value);
}

// A plot's x is the row, and its y runs from 0 at the top to 1.
const addPlot = (parent, rows) =>
  add(parent, "svg", { viewBox: `0 -0.06 ${Math.max(rows - 1, 1)} 1.12`, preserveAspectRatio: "none" });

function addCurve(plot, values, rows, low, high, attributes) {
  const step = (rows - 1) / Math.max(values.length - 1, 1);
  const points = values.map((value, at) => `${at * step},${(high - value) / (high - low)}`);
  return add(plot, "polyline", { ...attributes, points: points.join(" ") });
}

// The overview: one joint of all episodes, and their cards.

function drawTogether() {
  const name = one("#together select").value;
  const panels = [...plots].map(([number, own]) => [number, own, own.panels.find((panel) => panel.name === name)]);
  const found = panels.filter(([, , panel]) => panel);
  const low = Math.min(...found.map(([, , panel]) => panel.low));
  const high = Math.max(...found.map(([, , panel]) => panel.high));
  const rows = Math.max(...found.map(([, own]) => own.rows));
  one("#together .range").textContent = `${short(low)} to ${short(high)}, over ${short(rows / found[0][1].rate)} s`;
  one("#together svg")?.remove();
  const plot = addPlot(one("#together"), rows);
  for (const [number, own, panel] of found) {
    const values = decoded(panel, "joint" in panel.curves ? "joint" : "action");
    const curve = addCurve(plot, values, own.rows, low, high, { "data-number": number });
    add(curve, "title", {}, `Episode ${number}`);
    curve.onclick = () => (location.hash = `episode-${number}`);
  }
  showMarks();
}

if (plots.size) {
  const { panels } = [...plots.values()].at(-1); // the most usual episode
  const travel = (panel) => (Object.keys(panel.curves).length - 1) * (panel.high - panel.low);
  const widest = panels.reduce((best, panel) => (travel(panel) > travel(best) ? panel : best));
  for (const panel of panels) one("#together select").add(new Option(panel.name, panel.name, false, panel === widest));
  one("#together select").onchange = drawTogether;
}

one("#overview").onpointerover = ({ target }) => {
  const number = target.closest("[data-number]")?.dataset.number;
  for (const part of all(".pointed")) part.classList.remove("pointed");
  for (const part of all(`[data-number="${number}"]`)) part.classList.add("pointed");
};

one("#order").onchange = ({ target: { value } }) =>
  one(".cards").append(...all(".card").sort((first, second) => first.dataset[value] - second.dataset[value]));

// One episode: its plots follow its video, and move it.

function drawEpisode(section) {
  const own = plots.get(section.id.replace("episode-", ""));
  if (!own || one(".panels figure", section)) return;
  const video = one("video", section);
  const line = (plot, kind, row) => add(plot, "line", { class: kind, x1: row, x2: row, y1: -1, y2: 2 });
  const followers = own.panels.map((panel) => {
    const figure = add(one(".panels", section), "figure");
    const caption = add(figure, "figcaption");
    add(caption, "span", { class: "name" }, panel.name);
    const plot = addPlot(figure, own.rows);
    add(figure, "small", {}, `${short(panel.high)}\n${short(panel.low)}`);
    for (const [start, stop] of own.operator) {
      add(plot, "rect", { class: "operator", x: start, width: stop - start, y: -1, height: 3 });
    }
    const curves = Object.keys(panel.curves).map((kind) => {
      const values = decoded(panel, kind);
      addCurve(plot, values, own.rows, panel.low, panel.high, { class: kind });
      return [values, add(caption, "span", { class: kind })];
    });
    if (own.markedRow !== null) line(plot, "odd", own.markedRow);
    const cursor = line(plot, "cursor", 0);
    plot.onpointerdown = plot.onpointermove = ({ buttons, clientX }) => {
      const { left, width } = plot.getBoundingClientRect();
      if (buttons === 1) seek(Math.round(Math.min(Math.max((clientX - left) / width, 0), 1) * (own.rows - 1)));
    };
    return (row) => {
      for (const end of ["x1", "x2"]) cursor.setAttribute(end, row);
      for (const [values, reading] of curves) {
        reading.textContent = short(values[Math.round((row / Math.max(own.rows - 1, 1)) * (values.length - 1))]);
      }
    };
  });

  let shownFrame = null;
  function show(row) {
    for (const follow of followers) follow(row);
    one("output", section).value = `At ${(row / own.rate).toFixed(2)} s, row ${row}.`;
  }
  function seek(row) {
    show(row);
    if (!video) return;
    shownFrame = Math.max(own.frameRows.findLastIndex((framed) => framed <= row), 0);
    video.pause();
    video.currentTime = (shownFrame + 0.5) / own.frameRate;
  }
  function followVideo() {
    const frame = Math.min(Math.floor(video.currentTime * own.frameRate), own.frameRows.length - 1);
    if (frame !== shownFrame) show(own.frameRows[(shownFrame = frame)]);
  }
  if (video) {
    video.ontimeupdate = followVideo;
    video.onplay = function eachRedraw() {
      followVideo();
      if (!video.paused) requestAnimationFrame(eachRedraw);
    };
  }
  seek(own.markedRow ?? 0);
}

function showOpened() {
  for (const video of all("video")) video.pause();
  if (opened()) drawEpisode(opened());
}

function step(by) {
  const numbers = all(".card").map((card) => card.dataset.number);
  const at = numbers.indexOf(opened().id.replace("episode-", ""));
  location.hash = `episode-${numbers.at((at + by) % numbers.length)}`;
}

for (const button of all("[data-step]")) button.onclick = () => step(Number(button.dataset.step));

addEventListener("keydown", (event) => {
  if (!opened() || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("video") && !["d", "Escape"].includes(event.key)) return; // it has keys of its own
  const video = one("video", opened());
  const action = {
    ArrowLeft: () => step(-1),
    ArrowRight: () => step(1),
    Escape: () => (location.hash = ""),
    d: () => one("input", opened()).click(),
    " ": () => (video?.paused ? video.play() : video?.pause()),
  }[event.key];
  if (action) event.preventDefault();
  action?.();
});

// The marks, which outlast a reload where the browser lets a page store them.

const footer = one("#dropping");
const unreadable = all(".card input:checked").map((box) => box.value);
const marks = new Set(unreadable);

function showMarks() {
  for (const box of all("input")) box.checked = marks.has(box.value);
  for (const part of all("[data-number]")) part.classList.toggle("marked", marks.has(part.dataset.number));
  footer.hidden = !marks.size;
  one("b", footer).textContent = `${marks.size} marked.`;
  const numbers = [...marks].sort((first, second) => first - second).join(" ");
  one("#command").textContent = marks.size ? `${footer.dataset.command} ${numbers}` : "";
}

function mark(numbers, dropped) {
  for (const number of numbers) marks[dropped ? "add" : "delete"](String(number));
  try {
    localStorage.setItem(footer.dataset.key, JSON.stringify([...marks]));
  } catch {}
  showMarks();
}

try {
  const stored = JSON.parse(localStorage.getItem(footer.dataset.key)) ?? [];
  for (const box of all(".card input")) if (stored.includes(box.value)) marks.add(box.value);
} catch {}
for (const box of all("input")) box.onchange = () => mark([box.value], box.checked);
for (const button of all("[data-marks]")) button.onclick = () => mark(JSON.parse(button.dataset.marks), true);
one("#clear").onclick = () => mark([...marks].filter((number) => !unreadable.includes(number)), false);
one("#copy").onclick = () => {
  getSelection().selectAllChildren(one("#command"));
  navigator.clipboard?.writeText(one("#command").textContent);
};

if (plots.size) drawTogether();
showMarks();
addEventListener("hashchange", showOpened);
addEventListener("load", showOpened);
