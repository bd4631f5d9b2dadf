"""A built wheel works outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_the_notebooks_the_data_and_the_widgets_files(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    script = """if True:
        import bf16lab.cli, bf16lab.published
        bf16lab.cli.main(["lab", "--copy-only"])
        bf16lab.Dashboard(bf16lab.Study.load("bf16lab-notebooks/data/resnext101-zen5.json"))
        print(bf16lab.__file__, len(bf16lab.published.published_figures()))
    """
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.endswith(f"{tmp_path / 'site/bf16lab/__init__.py'} 2\n"), done.stderr
    copied = {path.name for path in tmp_path.glob("bf16lab-notebooks/notebooks/*")}
    assert copied == {path.name for path in ROOT.glob("notebooks/*.ipynb")}
