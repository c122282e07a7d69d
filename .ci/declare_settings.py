"""Rewrite [tool.flwr.app.config] in pyproject.toml from the settings: `python .ci/declare_settings.py`."""

import re
from pathlib import Path

import tomli_w

from hedgerow.runs.flower_config import declared_keys

path = Path(__file__).parents[1] / "pyproject.toml"
table = r"(?m)(?<=^\[tool\.flwr\.app\.config\]\n)(.+\n)*"
path.write_text(re.sub(table, tomli_w.dumps(declared_keys()), path.read_text(encoding="utf-8")), encoding="utf-8")
