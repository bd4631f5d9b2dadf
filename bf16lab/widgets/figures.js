// Draws a list of plotly figures, given as JSON, in the page's own text colour. A click selects a layer.

function loadPlotly(source) {
  if (!globalThis.bf16labPlotly) {
    // The bundle also sets window.Plotly, which may belong to another extension.
    const before = window.Plotly;
    const module = { exports: {} };
    new Function("module", source)(module);
    window.Plotly = before;
    globalThis.bf16labPlotly = module.exports;
  }
  return globalThis.bf16labPlotly;
}

// Mark the points that stand for a selected layer, or for a module inside one.
function mark({ data, layout }, selected, ink) {
  const layers = selected.split(" ").filter(Boolean);
  const inside = (path) => layers.some((layer) => path === layer || path.startsWith(`${layer}.`));
  for (const trace of layers.length ? data.filter((one) => one.customdata) : []) {
    const hits = trace.customdata.map((tag) => tag.split(" ").some(inside));
    const points = hits.flatMap((hit, index) => (hit ? [index] : []));
    if (trace.type === "icicle") {
      trace.marker.line = {
        width: hits.map((hit) => (hit ? 3 : 1)),
        color: hits.map((hit) => (hit ? ink : trace.marker.line.color)),
      };
    } else if (trace.type === "heatmap") {
      const frame = { type: "rect", yref: "paper", y0: 0, y1: 1, line: { color: ink, width: 1 } };
      layout.shapes = [...(layout.shapes ?? []), ...points.map((x) => ({ ...frame, x0: x - 0.5, x1: x + 0.5 }))];
    } else {
      trace.selectedpoints = points;
      trace.selected = { marker: { opacity: 1, ...(typeof trace.marker?.size === "number" && { size: 12 }) } };
      trace.unselected = { marker: { opacity: trace.type === "bar" ? 0.35 : 0.6 } };
    }
  }
}

function render({ model, el }) {
  const Plotly = loadPlotly(model.get("library"));

  function select({ points: [point] }) {
    const { pointNumber: number, data } = point;
    const tag = data.customdata?.[Array.isArray(number) ? number[1] : number];
    if (tag !== undefined) {
      model.set("selected", tag);
      model.save_changes();
    }
  }

  function draw() {
    const figures = model.get("figures").map((text) => JSON.parse(text));
    while (el.children.length > figures.length) {
      Plotly.purge(el.lastChild);
      el.lastChild.remove();
    }
    figures.forEach(({ data, layout }, index) => {
      const box = el.children[index] ?? el.appendChild(document.createElement("div"));
      box.style.height = `${layout.height}px`;
      layout.font.color = getComputedStyle(el).getPropertyValue("--jp-ui-font-color1") || layout.font.color;
      layout.width = el.clientWidth || undefined;
      layout.uirevision = layout.title.text; // Zoom and drill-down last until the figure is another one.
      mark({ data, layout }, model.get("selected"), layout.font.color);
      Plotly.react(box, data, layout, { ...model.get("config"), responsive: false });
      box.removeAllListeners("plotly_click");
      box.on("plotly_click", select);
    });
  }

  let width = 0;
  const resizing = new ResizeObserver(() => {
    if (el.clientWidth && el.clientWidth !== width) {
      width = el.clientWidth;
      draw();
    }
  });
  const theming = new MutationObserver(draw);
  el.classList.add("bf16lab-figures");
  resizing.observe(el);
  theming.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  const drawSoon = () => setTimeout(draw); // After plotly has finished with the click.
  model.on("change:figures", draw);
  model.on("change:selected", drawSoon);
  return () => {
    resizing.disconnect();
    theming.disconnect();
    model.off("change:figures", draw);
    model.off("change:selected", drawSoon);
    [...el.children].forEach((box) => Plotly.purge(box));
  };
}

export default { render };
