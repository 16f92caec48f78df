import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from manual import ROOT, blocks, commands

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("code", blocks("docs/guide.md", "python"), ids=["step", "function", "backend"])
def test_the_guides_examples_run(code, capsys, tmp_path):
    (tmp_path / "example.py").write_text(code)
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
    assert "so far against eager" in capsys.readouterr().out  # Either may win the race.


def test_the_placement_guides_commands_run(opweave, monkeypatch):
    monkeypatch.chdir(ROOT)
    starts = [opweave(*command).split()[:2] for command in commands("docs/placement.md")]
    assert starts == [["Graph", "file."], ["A", "step"]]


def test_the_prediction_guides_commands_run(opweave, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/samples/profile-with-steps-v1.json", "profile.json")
    shutil.copy(ROOT / "tests/samples/cluster-v1.toml", "cluster.toml")
    shutil.copy(ROOT / "tests/samples/calibration-v1.json", "network.json")
    predicted, advised = (opweave(*command) for command in commands("docs/prediction.md"))
    assert "16" in predicted and "DistributedDataParallel" in advised  # The cluster is of GPUs.


def test_the_language_model_guides_commands_run(opweave, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    page = "docs/language-models.md"
    shutil.copy(ROOT / "tests/samples/config.json", "config.json")
    Path("gpus.toml").write_text(*blocks(page, "toml"))
    Path("runs.csv").write_text(*blocks(page, "csv"))
    advised, sharded, piped, fitted, again = (json.loads(opweave(*command, "--json")) for command in commands(page))
    assert sharded["points"][-1]["fits"] and piped["points"][-1]["fits"] and fitted["mean_error"] < 0.05
    before, after = (advice["options"][0]["interval"] for advice in (advised, again))
    assert after[1] / after[0] < before[1] / before[0] == pytest.approx(2.7, abs=0.05)


def test_the_tuning_guides_command_runs(opweave, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    (tmp_path / "train.py").write_text("import sys\nassert sys.argv[1:] == ['--lr', '0.1']")
    ((name, *rest),) = commands("docs/tuning.md")
    assert json.loads(opweave(name, "--json", "--budget", "3s", *rest))["trials"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", ["papers.md", "architecture.md"])
def test_the_named_modules_exist(page):
    named = re.findall(r"`([\w/]+(?:\.py|\.h|/))`", (ROOT / "docs" / page).read_text())
    assert named
    missing = [name for name in named if not (ROOT / name).exists() and not any((ROOT / "src").rglob(name.rstrip("/")))]
    assert missing == []
