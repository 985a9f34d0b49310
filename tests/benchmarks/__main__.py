"""Prints the table of docs/performance.md: `make benchmark`, or python -m tests.benchmarks [NAME...]"""

import argparse
import importlib
import tempfile
from pathlib import Path

BENCHMARKS = dict.fromkeys(
    (
        "compare",
        "healthy",
        "module",
        "no_cause",
        "outputs",
        "scan",
        "static",
        "images",
        "large_images",
        "layers",
        "exact",
        "probe",
    ),
    "cpu",
)
BENCHMARKS |= dict.fromkeys(("throughput", "small_card", "recompute"), "gpu")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=["cpu"], help=f"cpu, gpu, or some of {', '.join(BENCHMARKS)}")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "bndiag-benchmarks"), help="for models")
options = parser.parse_args()
if unknown := set(options.names) - {*BENCHMARKS, *BENCHMARKS.values()}:
    parser.error(f"no benchmark is named {unknown.pop()}")
options.folder.mkdir(exist_ok=True)
print("| Work | bndiag | Beside | Ratio |\n|---|---|---|---|")
for name, device in BENCHMARKS.items():
    if {name, device} & set(options.names):
        getattr(importlib.import_module(f"tests.benchmarks.{device}"), name)(options.folder, options.repeats)
