"""Between tensors that agree, the two models take other steps.

Why: The finding shows both sides' steps, with their modules and source lines where known.

Example: A port leaves out a residual connection. An exporter ignores an argument of a pooling layer.

Remedy: Make the source take the other side's steps. If it does already, the exporter is at fault, and `--reproducer`
writes what a bug report needs.
"""

from bndiag.rules.other_steps import report

__all__ = ["report"]

NAME = "graph-mismatch"
