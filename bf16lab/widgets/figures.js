// Draws a list of plotly figures, given as JSON, in the page's own text colour.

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

function render({ model, el }) {
  const Plotly = loadPlotly(model.get("library"));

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
      Plotly.react(box, data, layout, { ...model.get("config"), responsive: false });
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
  el.style.overflow = "hidden";
  resizing.observe(el);
  theming.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  model.on("change:figures", draw);
  return () => {
    resizing.disconnect();
    theming.disconnect();
    model.off("change:figures", draw);
    [...el.children].forEach((box) => Plotly.purge(box));
  };
}

export default { render };
