import re
from pathlib import Path

import numpy as np

from tests.support.api import unique_name

MANUAL = Path(__file__).parents[2] / "docs/reference/python.md"


def test_the_manuals_examples_run(server, monkeypatch):
    monkeypatch.setenv("BN_URL", server.url)
    script = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    exec(re.sub(r'"(sensors|customers)"', rf'"{unique_name()}.\1"', script), names := {})
    names["client"].close()
    assert np.array_equal(names["served"], names["outputs"][0])
    assert [*names["frame"]] == ["id", "income", "age"] and abs(names["frame"]["age"].mean()) < 1e-12
    assert names["version"] == 4
