// The views of inputs.py.

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
}

function toggles({ model, el }) {
  const [title, row, help] = ["title", "toggles", "help"].map((part) => element("div", `bf16lab-${part}`));
  title.textContent = model.get("title");
  row.setAttribute("role", "group");
  row.setAttribute("aria-label", model.get("title"));
  el.append(title, row, help);

  function draw() {
    const options = model.get("options");
    while (row.children.length > options.length) row.lastChild.remove();
    help.classList.remove("bf16lab-refusal");
    options.forEach(([value, label, about, refusal], index) => {
      const button = row.children[index] ?? row.appendChild(element("button"));
      const chosen = value === model.get("value");
      button.className = `bf16lab-button${chosen ? " bf16lab-on" : ""}`;
      button.textContent = label;
      button.title = refusal || about;
      button.setAttribute("aria-pressed", chosen);
      button.setAttribute("aria-disabled", Boolean(refusal));
      if (chosen) help.textContent = refusal || about;
      button.onclick = () => {
        if (refusal) {
          help.textContent = refusal;
          help.classList.add("bf16lab-refusal");
        } else {
          model.set("value", value);
          model.save_changes();
          draw();
        }
      };
    });
  }

  draw();
  model.on("change:options", draw);
  model.on("change:value", draw);
}

function panel({ model, el }) {
  const draw = () => (el.innerHTML = model.get("value"));
  draw();
  model.on("change:value", draw);
  el.addEventListener("click", async (event) => {
    const button = event.target.closest("[data-action]");
    if (!button) return;
    const { action, argument } = button.dataset;
    if (action !== "copy") return model.send({ action, argument });
    try {
      await navigator.clipboard.writeText(argument);
      button.textContent = "Copied";
    } catch {
      // A page served over plain HTTP from another host has no clipboard.
      getSelection().selectAllChildren(el.querySelector("pre"));
      button.textContent = "Press Ctrl+C";
    }
  });
}
