"""Times the whole process of `bndiag probe` on the CPU: python tests/benchmarks/probe_time.py"""

import subprocess
import sys
import time

if __name__ == "__main__":
    command, times = [sys.executable, "-c", "from bndiag_cli.main import main; main()", "probe", "--device", "cpu"], []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    print(f"probe --device cpu: median {sorted(times)[1]:.1f} s of three runs (target: under 20 s)")
