// Reads a chart's values out under the pointer. The page is complete without this.
const tip = document.body.appendChild(document.createElement("div"));
const cursor = document.createElement("div");
tip.id = "tip";
tip.hidden = true;
cursor.className = "cursor";

function line(className, text) {
  return Object.assign(document.createElement("div"), { className, textContent: text });
}

function show(plot, data, event) {
  const box = plot.getBoundingClientRect();
  const share = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.9999);
  const bucket = Math.floor((data.axis[0] + share * (data.axis[1] - data.axis[0])) / data.width);
  const time = new Date(bucket * data.width).toISOString();
  const values = Object.entries(data.values).map(([name, values]) =>
    line(name, `${(values[bucket - data.first] ?? 0).toLocaleString("en")} ${name}`),
  );
  tip.replaceChildren(line("when", `${time.slice(0, data.width < 1000 ? 22 : 19)}Z`), ...values);
  tip.hidden = false;
  const fits = event.clientX + 14 + tip.offsetWidth < innerWidth;
  tip.style.left = `${Math.max(0, event.clientX + (fits ? 14 : -14 - tip.offsetWidth))}px`;
  tip.style.top = `${Math.max(0, event.clientY - tip.offsetHeight - 10)}px`;
  cursor.style.left = `${100 * share}%`;
  plot.append(cursor);
}

// The document listens, because the live page replaces its chart.
document.onpointermove = document.onpointerdown = document.onpointerout = (event) => {
  const plot = event.type !== "pointerout" && event.target.closest?.("[data-plot]");
  if (plot) {
    show(plot, JSON.parse(plot.dataset.plot), event);
  } else {
    tip.hidden = true;
    cursor.remove();
  }
};
