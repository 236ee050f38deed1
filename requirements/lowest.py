"""Print each dependency at its lower bound, as constraints for pip: `make test-lowest`."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for name, version in re.findall(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", " ".join(group)):
            print(f"{name}=={version}")
