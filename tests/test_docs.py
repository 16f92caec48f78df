import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GUIDE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("code", GUIDE, ids=["step", "backend"])
def test_the_guides_examples_run(code, capsys, tmp_path):
    (tmp_path / "example.py").write_text(code)
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
    assert "x eager's speed" in capsys.readouterr().out
