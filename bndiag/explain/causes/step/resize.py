"""Another way to resize: the interpolation, where the new samples lie, and how they are rounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from bndiag.explain.causes.correction import Correction, Place
from bndiag.graph.nodes import Rewrite

RULE = "resize-mismatch"
_COORDINATES = ("half_pixel", "align_corners", "asymmetric")
_ROUNDINGS = ("floor", "round_prefer_ceil", "round_prefer_floor", "ceil")
_TORCH_CUBIC, _TENSORFLOW_CUBIC = -0.75, -0.5


@dataclass(frozen=True)
class _Convention:
    mode: str
    coordinates: str
    rounding: str | None = None
    cubic: float | None = None
    antialias: bool = False

    def __str__(self) -> str:
        details = [f"{self.coordinates} coordinates"]
        details += [f"{self.rounding} rounding"] if self.rounding else []
        details += [f"a = {self.cubic:g}"] if self.cubic else []
        details += ["antialiasing"] if self.antialias else []
        return f"resizes by {self.mode} interpolation with {' and '.join(details)}"

    def for_torch(self, rank: int) -> str:
        if self.mode == "nearest":
            modes = {("asymmetric", "floor"): "nearest", ("half_pixel", "round_prefer_ceil"): "nearest-exact"}
            mode = modes.get((self.coordinates, self.rounding or ""))
            return (
                f'use mode="{mode}"' if mode else "F.interpolate has no such mode; pick the positions with index_select"
            )
        if self.coordinates == "asymmetric" or (self.cubic == _TENSORFLOW_CUBIC and not self.antialias):
            return "F.interpolate has no such mode; use F.grid_sample with these coordinates"
        mode = ("", "bi", "tri")[min(max(rank, 1), 3) - 1] + self.mode
        line = f'use mode="{mode}", align_corners={self.coordinates == "align_corners"}'
        return line + ", antialias=True" * self.antialias


def _conventions(shrinks: bool) -> Iterator[_Convention]:
    """Those of PyTorch and TensorFlow 2 come first, since several can pick the same neighbours."""
    yield _Convention("nearest", "asymmetric", "floor")
    yield _Convention("nearest", "half_pixel", "round_prefer_ceil")
    for coordinates, antialias in product(_COORDINATES, (False, True) if shrinks else (False,)):
        yield _Convention("linear", coordinates, antialias=antialias)
    for coordinates, rounding in product(_COORDINATES, _ROUNDINGS):
        yield _Convention("nearest", coordinates, rounding)
    for coordinates, cubic in product(_COORDINATES, (_TORCH_CUBIC, _TENSORFLOW_CUBIC)):
        yield _Convention("cubic", coordinates, cubic=cubic)


def corrections(place: Place) -> Iterator[Correction]:
    if place.node.op != "Resize":
        return
    options = place.node.attributes
    mode = options.get("mode", "nearest")
    own = _Convention(
        mode,
        options.get("coordinate_transformation_mode", "half_pixel").removeprefix("pytorch_"),
        options.get("nearest_mode", "round_prefer_floor") if mode == "nearest" else None,
        options.get("cubic_coeff_a", _TORCH_CUBIC) if mode == "cubic" else None,
        bool(options.get("antialias")),
    )
    before, after = place.shape(place.step.inputs[0]), place.shape(place.step.outputs[0])
    others = dict.fromkeys(_conventions(shrinks=any(new < old for old, new in zip(before, after, strict=True))))
    for other in (convention for convention in others if convention != own):
        attributes = {
            "mode": other.mode,
            "coordinate_transformation_mode": other.coordinates,
            "nearest_mode": other.rounding,
            "cubic_coeff_a": other.cubic,
            "exclude_outside": 1 if other.cubic == _TENSORFLOW_CUBIC else None,
            "antialias": 1 if other.antialias else None,
        }
        yield Correction(
            RULE,
            _cause(own, other),
            place.part,
            str(own),
            str(other),
            line := other.for_torch(len(before) - 2),
            (Rewrite(place.step.name, attributes=attributes),),
            common=other.mode == "linear" or line.startswith("use"),
        )


def _cause(own: _Convention, other: _Convention) -> str:
    if (own.mode, own.cubic, own.antialias) != (other.mode, other.cubic, other.antialias):
        return "mode"
    return "coordinates" if own.coordinates != other.coordinates else "rounding"
