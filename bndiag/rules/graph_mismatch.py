"""Between tensors that agree, the two models take other steps.

Why: It needs no catalogue: the finding shows both sides' steps, with their modules and source lines where those are
known. Its `cause` is missing, extra, order, attribute, constant or other. It is an error once a run with the other
side's steps in their place confirms it. What lies behind the steps is checked on the other side's tensors, and so is
not blamed with them.

Example: A port leaves out a residual connection. An exporter ignores an argument of a pooling layer.

Remedy: Make the source take the other side's steps. If it does already, the exporter is at fault, and `--reproducer`
writes what a bug report needs.
"""

from bndiag.rules.other_steps import report

__all__ = ["report"]

NAME = "graph-mismatch"
