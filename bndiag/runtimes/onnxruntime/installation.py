"""Noticing an environment in which onnxruntime's two distributions have overwritten each other."""

from functools import cache
from importlib import metadata


@cache
def onnxruntime_clash() -> str | None:
    """They install into one folder and declare no conflict, so the one that came last decides what works."""
    try:
        cpu, gpu = (metadata.distribution(name) for name in ("onnxruntime", "onnxruntime-gpu"))
    except metadata.PackageNotFoundError:
        return None
    if cpu.locate_file("") != gpu.locate_file(""):  # one merely hides the other
        return None
    return (
        f"onnxruntime {cpu.version} and onnxruntime-gpu {gpu.version} are both installed, and overwrite each other; "
        "run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"
    )
