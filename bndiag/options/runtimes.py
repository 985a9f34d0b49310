"""What --backend and --provider take."""

import re
from dataclasses import dataclass
from importlib import metadata

ENTRY_POINT_GROUP = "bndiag.backends"
RUNTIMES = {
    "onnxruntime": "bndiag.runtimes.onnxruntime.runtime:OnnxRuntime",
    "torch": "bndiag.runtimes.pytorch.runtime:Torch",
    "openvino": "bndiag.runtimes.backends.openvino:OpenVino",
}
"""Those that come with bndiag. Each is imported when it is first used."""
_KEY = r"[\w.]+="
PROVIDER_PATTERN = re.compile(rf"[\w-]+(:{_KEY}.*)?")
_BETWEEN_OPTIONS = re.compile(rf",(?={_KEY})")
"""A value may hold commas too, as TensorRT's lists of shapes do."""


def installed_backends() -> dict[str, str]:
    """Those that other packages add."""
    return {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def backend_class_path(name: str) -> str | None:
    return RUNTIMES.get(name) or installed_backends().get(name)


@dataclass(frozen=True)
class Provider:
    """One of onnxruntime's execution providers. `library` is the file of a plug-in, if the user has named one."""

    name: str
    options: tuple[tuple[str, str], ...] = ()
    library: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Provider":
        name, _, rest = text.partition(":")
        pairs = (option.partition("=") for option in _BETWEEN_OPTIONS.split(rest) if option)
        options = {key: value for key, _, value in pairs}
        library = options.pop("library", None)
        return cls(name, tuple(options.items()), library)
