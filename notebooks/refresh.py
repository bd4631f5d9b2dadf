"""Run the tutorials, or those whose names start as given, and save their outputs.

Widgets are left out, since they live only as long as a kernel.
"""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"
FOLDER = Path(__file__).parent

for path in sorted(FOLDER.glob("*.ipynb")):
    # An output that the user did not make leaves a notebook untrusted, and a reload would then hide the dashboard.
    if "dashboard" in path.name or not path.name.startswith(tuple(sys.argv[1:]) or ""):
        continue
    notebook, start = nbformat.read(path, as_version=4), time.monotonic()
    NotebookClient(notebook, store_widget_state=False, record_timing=False).execute(cwd=FOLDER)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if WIDGET not in output.get("data", {})]
    nbformat.write(notebook, path)
    print(f"{path.name}: {time.monotonic() - start:.0f} s, {path.stat().st_size // 1000} KB", flush=True)
