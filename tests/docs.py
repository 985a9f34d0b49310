"""The code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def python_snippets(page):
    return blocks(ROOT / "docs" / page, "python")
