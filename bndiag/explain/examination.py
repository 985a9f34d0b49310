"""What a job gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bndiag.graph.model import Model
from bndiag.job import Inputs
from bndiag.records import ModelReport
from bndiag.rules.evidence import Difference

if TYPE_CHECKING:
    from bndiag.explain.correspondence import Correspondence


@dataclass(frozen=True)
class Examination:
    """A model's report, and how it differs from its reference.

    The `model` has the folded layers that the reference shows, and the `inputs` may be those of a dump.
    `inner_steps` gives the norm that each of those steps is inside.
    """

    report: ModelReport
    model: Model
    differences: Sequence[Difference] = ()
    inputs: Inputs = None
    correspondence: "Correspondence | None" = None
    inner_steps: Mapping[str, str] = field(default_factory=dict)
