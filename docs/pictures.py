"""Takes the manual's pictures from a real run on the samples: `make pictures`. Needs chromium on PATH."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console  # noqa: TID251
from rich.terminal_theme import MONOKAI  # noqa: TID251
from rich.text import Text  # noqa: TID251

FOLDER = Path(__file__).parent / "pictures"
COMMAND = "compare keras_port/port.onnx --ref keras_port/tf_outputs.npz"
_TERMINAL = """<body style="margin:0; padding:14px 18px; background:{background}; color:{foreground}">
<pre style="margin:0; font:14px/18px 'DejaVu Sans Mono', monospace">{code}</pre>"""
OFFLINE = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


def screenshot(page: Path, name: str, width: int, height: int) -> None:
    flags = ["headless", "hide-scrollbars", f"user-data-dir={page.parent / 'profile'}", *OFFLINE.split()]
    flags += ["no-sandbox"] * (os.geteuid() == 0) + [f"window-size={width},{height}", f"screenshot={FOLDER / name}"]
    subprocess.run(["chromium", *(f"--{each}" for each in flags), page.as_uri()], check=True, capture_output=True)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        report, terminal = Path(folder, "report.html"), Path(folder, "terminal.html")
        printed = subprocess.run(
            [str(Path(sys.executable).with_name("bndiag")), *COMMAND.split(), "--report", report],
            cwd=FOLDER.parents[1] / "sample_models",
            env=os.environ | {"FORCE_COLOR": "1", "COLUMNS": "96", "TERM": "xterm", "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        ).stdout
        console = Console(record=True, width=100)
        console.print(Text.from_ansi(f"$ bndiag {COMMAND}\n{printed}"))
        terminal.write_text(console.export_html(theme=MONOKAI, code_format=_TERMINAL, inline_styles=True))
        screenshot(terminal, "compare.png", 860, 18 * printed.count("\n") + 48)
        screenshot(report, "report.png", 1100, 820)


if __name__ == "__main__":
    main()
