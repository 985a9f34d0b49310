"""Running the command in a process of its own."""

import os
import subprocess
import sys

from tests.docs import ROOT

COMMAND = "from bndiag_cli.main import main; main()"
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'cli'}"}


def process(*arguments, before="", **environment):
    command = [sys.executable, "-P", "-c", f"{before}\n{COMMAND}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, env=ENVIRONMENT | environment)
