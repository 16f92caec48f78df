"""The reports' pages in headless Chromium. OPWEAVE_SCREENSHOTS names a folder for pictures of them."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from twins import adam, settle

import opweave as package

SAMPLES = Path(__file__).parent.parent / "samples"
HOSTILE = "</script><img src=x onerror=alert(1)><!--\"'&amp;"
FORWARD, WEIGHT_GRADIENT, TRANSFER = "0,114,178", "230,159,0", "204,121,167"
SHARE_BY_COLOUR = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height), shares = {};
  for (let i = 0; i < data.length; i += 4) {
    const colour = data.slice(i, i + 3).join();
    if (data[i + 3] === 255) shares[colour] = (shares[colour] ?? 0) + 4 / data.length;
  }
  return shares;
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium on the PATH: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, request):
    """Opens a file offline. The test fails if the page has an error, opens a dialog or asks for anything."""
    context, trouble = browser.new_context(offline=True, viewport={"width": 1200, "height": 1000}), []

    def opened(path):
        page = context.new_page()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda asked: asked.url != path.as_uri() and trouble.append(asked.url))
        page.goto(path.as_uri())
        if folder := os.environ.get("OPWEAVE_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{request.node.name}-{path.stem}.png", full_page=True)
        return page

    yield opened
    context.close()
    assert not trouble


@pytest.fixture
def page_of(opweave, show, tmp_path):
    def run(*arguments):
        path = tmp_path / f"{arguments[0]}.html"
        facts = json.loads(opweave(*arguments, "--json", "--html", path))
        return show(path), facts

    return run


def figure(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title))


def data(page, title):
    return next(item for item in json.loads(page.text_content("#figures")) if item["title"].startswith(title))


def colours(section):
    return section.locator("canvas").evaluate(SHARE_BY_COLOUR)


def is_vivid(colour):
    """As the lines are, and the axes and labels are not."""
    channels = list(map(int, colour.split(",")))
    return max(channels) - min(channels) > 80


def point_at(page, section, share, down=40):
    section.scroll_into_view_if_needed()
    box = section.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + down)


def graph_file(path, ops):
    path.write_text(json.dumps({"format": "opweave-graph", "version": 1, "ops": ops}))
    return path


def cluster_file(path, name="cpu"):
    path.write_text(f'[network]\nbandwidth = "1GB/s"\n[[device]]\nname = {json.dumps(name)}\nkind = "cpu"\ncount = 4')
    return path


def test_a_steps_page_and_its_place_in_a_notebook(show, tmp_path, small_workload):
    workload = small_workload("inception")
    step = package.TrainStep(workload.model, adam(workload.model), workload.loss_fn, threads=2, strict=True)
    settle(step, workload.make_batch)
    step(*workload.make_batch())
    report = step.report()
    report.save(tmp_path / "step.html")
    page, facts = show(tmp_path / "step.html"), report.to_dict()
    expect(page.locator("h1")).to_contain_text(f"{facts['speedup']:.2f}x eager's speed")
    measured, simulated = data(page, "Timeline")["bands"]
    assert [max(band["ends"]) for band in (measured, simulated)] == pytest.approx(
        [facts["makespan_s"], facts["simulated_s"]]
    )
    path_s = sum(measured["ends"][op] - measured["starts"][op] for op in measured["critical"])
    assert path_s == pytest.approx(facts["critical_path_s"], rel=1e-4)
    assert max(data(page, "Memory")["series"][0]["values"]) == facts["peak_bytes"]
    assert data(page, "Thread scaling")["places"] == [1, 2]
    assert {FORWARD, WEIGHT_GRADIENT} <= colours(figure(page, "Timeline")).keys()
    assert FORWARD in colours(figure(page, "Memory"))
    assert any(map(is_vivid, colours(figure(page, "Thread scaling"))))  # Measured lines may hide each other.

    (tmp_path / "notebook.html").write_text(f"<h1>cell</h1>{report._repr_html_() * 2}", encoding="utf-8")
    notebook = show(tmp_path / "notebook.html")
    expect(notebook.locator("h1")).to_have_text("cell")
    for frame in range(2):
        assert FORWARD in colours(figure(notebook.frame_locator("iframe").nth(frame), "Timeline"))


def test_zooming_pointing_and_finding(page_of, tmp_path):
    """a (1 s) --> b (2 s) --> d (1 s)
    \\-> c (1 s) -/"""
    ops = [
        {"name": "a", "seconds": 1, "phase": "forward"},
        {"name": "b", "seconds": 2, "inputs": ["a"], "phase": "weight_grad"},
        {"name": "c", "seconds": 1, "inputs": ["a"]},
        {"name": "d", "seconds": 1, "inputs": ["b", "c"]},
    ]
    page, _ = page_of("inspect", graph_file(tmp_path / "graph.json", ops))
    timeline = figure(page, "Timeline")
    view, tip = timeline.locator("output"), timeline.locator(".tip")
    point_at(page, timeline, 0.4)
    expect(tip).to_have_text("c\nother, 1 s from 1 s, lane 0")
    point_at(page, timeline, 0.4, down=75)
    expect(tip).to_have_text("b\nweight gradient, 2 s from 1 s, lane 1, on the critical path")
    for button, shown in (("Zoom in", "2 s from 1 s"), ("Later", "2 s from 2 s"), ("Show all", "4 s from 0")):
        page.get_by_text(button).click()
        expect(view).to_have_text(shown)
    point_at(page, timeline, 0.55)
    page.mouse.down()
    point_at(page, timeline, 0.7)
    page.mouse.up()
    expect(view).to_contain_text(" ms from 2.")
    assert FORWARD not in colours(timeline)
    page.get_by_text("Show all").click()
    page.get_by_role("searchbox").fill("A")
    assert colours(timeline).keys() & {FORWARD, WEIGHT_GRADIENT} == {FORWARD}


def test_names_stay_text(page_of, tmp_path):
    ops = [{"name": f"{HOSTILE}{i}", "type": HOSTILE, "seconds": 1, "memory_bytes": 10} for i in range(4)]
    graph = graph_file(tmp_path / "graph.json", ops)
    for arguments in (
        ["inspect"],
        ["place", "--cluster", cluster_file(tmp_path / "c.toml", HOSTILE), "--partitioner", "heft"],
    ):
        page, _ = page_of(*arguments, graph)
        point_at(page, figure(page, "Timeline"), 0.5)
        expect(page.locator(".tip")).to_contain_text(HOSTILE)
        expect(page.locator(".columns").first).to_contain_text(HOSTILE)
        assert set(data(page, "Timeline")["bands"][0]["phases"]) == {"other"}  # The file gives none.
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    expect(figure(page, "Memory").locator(".u-legend")).to_contain_text(HOSTILE)


def test_fifty_thousand_operators(page_of, tmp_path):
    generator, phases = random.Random(0), ("forward", "input_grad", "weight_grad", "update")
    ops = [
        {"name": f"block{i // 100}.op{i}", "seconds": generator.uniform(1e-5, 1e-3), "output_bytes": 50_000}
        | {
            "phase": phases[i // 12_500],
            "inputs": [f"block{j // 100}.op{j}" for j in {i - generator.randint(1, 9)} if j >= 0],
        }
        for i in range(50_000)
    ]
    graph, cluster = graph_file(tmp_path / "graph.json", ops), cluster_file(tmp_path / "cluster.toml")
    page, facts = page_of("place", graph, "--cluster", cluster, "--partitioner", "hash", "--scheduler", "fifo")
    timeline, (band,) = figure(page, "Timeline"), data(page, "Timeline")["bands"]
    assert sum(len(row["spans"]) for row in band["rows"]) == 50_000 + facts["transfers"]
    assert page.locator("*").count() < 500  # Spans are painted, and are not elements.
    assert {FORWARD, WEIGHT_GRADIENT, TRANSFER} <= colours(timeline).keys()
    for _ in range(11):
        page.get_by_text("Zoom in").click()
    for place in range(1, 40):
        point_at(page, timeline, place / 40, down=32)
        if name := timeline.locator(".tip").text_content().partition("\n")[0]:
            break
    assert facts["ops"][name]["device"] == "cpu0"
    assert facts["ops"][name]["start_s"] == pytest.approx(facts["makespan_s"] / 2, rel=0.01)


def test_specks_are_painted_as_tall_as_their_row_is_busy(page_of, tmp_path):
    """Two devices take turns: one works three times as long as the other."""
    ops = [
        {"name": f"op{i}", "seconds": 0.003 if i % 2 else 0.001, "inputs": [f"op{i - 1}"] * (i > 0)}
        | {"phase": "forward" if i % 2 else "weight_grad", "colocate": f"group{i % 2}"}
        for i in range(40_000)
    ]
    graph, cluster = graph_file(tmp_path / "graph.json", ops), cluster_file(tmp_path / "cluster.toml")
    page, _ = page_of("place", graph, "--cluster", cluster, "--partitioner", "hash", "--scheduler", "fifo")
    shares = colours(figure(page, "Timeline"))
    assert shares[FORWARD] / shares[WEIGHT_GRADIENT] == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("strategy", ["async-ps", "all-reduce", "pipeline"])
def test_the_scaling_chart(page_of, strategy):
    profile = SAMPLES / "profile-with-steps-v1.json"
    page, facts = page_of("predict", profile, "--strategy", strategy, "--workers", "1-4", "--bandwidth", "10MB/s")
    chart = figure(page, "Throughput")
    assert data(page, "Throughput")["series"][0]["values"] == [point["samples_per_s"] for point in facts["points"]]
    point_at(page, chart, 0.99)
    expect(chart.locator(".u-value").first).to_have_text(str(facts["points"][-1]["workers"]))
    assert TRANSFER in colours(figure(page, "Timeline"))
    if strategy == "all-reduce":
        rows = [row["name"] for row in data(page, "Timeline")["bands"][0]["rows"]]
        assert rows == ["worker 0 (x4)", "links"]


def test_pipeline_advice_and_comparison(page_of, tmp_path):
    layers, cluster = tmp_path / "layers.csv", cluster_file(tmp_path / "cluster.toml")
    rows = [f"block{i},{2 + i},{5 + i},4000000,65536,{1000 * i}" for i in range(1, 7)]
    layers.write_text("\n".join(["name,forward_ms,backward_ms,parameter_bytes,output_bytes,saved_bytes", *rows]))
    page, facts = page_of("pipeline", layers, "--devices", "2", "--microbatches", "4", "--bandwidth", "1GB/s")
    assert [max(line["values"]) for line in data(page, "Saved bytes")["series"]] == facts["peak_saved_bytes"]
    page, facts = page_of("advise", layers, "--cluster", cluster)
    expect(page.locator(".summary").first).to_contain_text(facts["options"][0]["code"])
    expect(figure(page, "The best option").locator(".u-legend")).to_contain_text(facts["options"][0]["strategy"])
    page, facts = page_of("place", layers, "--cluster", cluster, "--compare", "--iterations", "10")
    rows = page.locator(".columns").last.locator("td:first-child")
    expect(rows).to_have_text(list(dict.fromkeys(item["partitioner"] for item in facts["compare"])))
