"""`make lab` against a real kernel, and the report, both in a real browser."""

import pytest
import torch
from helpers import BF16
from jupyter_page import BROWSER, PLOT, ROOT, button, lab_page, new_page, run_cell
from playwright.sync_api import expect

from bf16lab import Study, Workload, compare

pytestmark = pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")
FUSED = "bf16 channels_last graph"


@pytest.fixture
def page(tmp_path):
    if not (ROOT / ".venv/bin/bf16lab").exists():
        pytest.skip("needs the environment of `make install`")
    with lab_page(tmp_path, height=1300) as page:
        yield page


def plotted(page, rows):
    """The labels and values of the speedup plot, once it has that many rows and nothing is running."""
    page.wait_for_function(
        f"{PLOT}?.layout?.title.text.startsWith('Speedup') && {PLOT}.data[0].x.length === {rows}"
    )
    expect(button(page, "Measure again")).to_be_visible()
    return page.evaluate(f"[{PLOT}.layout.yaxis.ticktext, {PLOT}.data[0].x]")


def test_toggle_cancel_keep_a_layer_and_reload(page, tmp_path):
    run_cell(page, 0)
    assert plotted(page, 2)[0] == ["fp32", FUSED]
    speedup = page.locator(".bf16lab-tile b").first

    page.locator(".bf16lab select").first.select_option(label="bert-large")
    expect(speedup).to_have_text("…")
    button(page, "Cancel").click()
    expect(page.get_by_text("Cancelled.")).to_be_visible()
    expect(page.locator(".bf16lab .js-plotly-plot")).to_have_count(0)

    page.locator(".bf16lab select").first.select_option(label="digits")
    plotted(page, 2)
    button(page, "none").click()
    labels, speedups = plotted(page, 3)
    assert labels[2] == "bf16 channels_last"
    expect(speedup).to_have_text(f"{speedups[2]:.2f}x")
    assert page.locator(".bf16lab [data-title*='loud'], .bf16lab [data-title*='Share']").count() == 0
    button(page, "tf32").click(force=True)
    expect(page.locator(".bf16lab-refusal")).to_contain_text("needs a CUDA GPU")

    button(page, "Ops").click()
    page.wait_for_function(f"{PLOT}.layout.title.text === 'Time by module'")
    row = page.evaluate(f"{PLOT}.layout.yaxis.ticktext.indexOf('block2.conv')")
    times = page.evaluate(f"{PLOT}.data[1].x")
    page.locator(".bf16lab .js-plotly-plot .point path").nth(row).click(force=True)
    expect(page.locator(".bf16lab-layer b")).to_have_text("block2.conv")
    button(page, "Error").click()
    marked = "data.flatMap(trace => (trace.selectedpoints ?? []).map(point => trace.customdata[point]))"
    page.wait_for_function(
        f"{PLOT}.layout.title.text.startsWith('Error') && {PLOT}.{marked}.includes('block2.conv')"
    )

    button(page, "Keep in FP32").click()
    button(page, "Speedup").click()
    before = plotted(page, 4)
    assert before[0][3] == "bf16 channels_last keep=block2.conv"

    page.keyboard.press("Control+s")
    expect(page.get_by_text("Saving completed")).to_be_visible()
    page.reload()
    assert plotted(page, 4) == before
    expect(button(page, "Back to BF16")).to_be_visible()
    expect(button(page, "none")).to_have_attribute("aria-pressed", "true")

    # What was plotted is what the kernel holds.
    button(page, "Save study").click()
    expect(page.get_by_text("Saved 4 runs")).to_be_visible()
    study = Study.load(tmp_path / "notebooks/study.json")
    assert study.summary["speedup"].tolist() == before[1]
    convs = study.ops[(study.ops["module"] == "block2.conv")].groupby("recipe")
    assert convs["self_ms"].sum()[labels[2]] == pytest.approx(times[row])
    assert set(convs.get_group(before[0][3]).query("kind == 'conv'")["dtype"]) == {"fp32"}
    run_cell(page, 1)
    expect(page.locator(".jp-OutputArea-output table").last).to_contain_text(f"{before[1][3]:.2f}x")


def test_the_report_opens_offline_and_names_stay_text(tmp_path):
    name = '</script></title><img src=x onerror="window.broken=1"> $a$ <b>&amp;'
    model = torch.nn.Sequential()
    model.add_module(name.replace(".", "-"), torch.nn.Linear(8, 8))
    study = compare(Workload(model.eval(), torch.randn(2, 8), name=name), BF16, time_limit=0.05)
    report, events = study.report(tmp_path / "a.html").as_uri(), []
    with new_page() as page:
        page.context.set_offline(True)
        page.on("request", lambda request: events.append(request.url))
        page.on("pageerror", events.append)
        page.goto(report)
        expect(page.locator(".js-plotly-plot .main-svg").first).to_be_visible()
        assert page.evaluate("document.querySelector('.js-plotly-plot').data[0].x") == list(
            study.summary["speedup"]
        )
        assert page.locator("h1").inner_text().startswith(name)
        assert page.title().startswith(name)
        expect(page.locator(".ytick", has_text="</script>").first).to_be_visible()
        assert page.locator("img").count() == 0
        assert torch.__version__ in page.locator("body").inner_text()
    assert events == [report]
