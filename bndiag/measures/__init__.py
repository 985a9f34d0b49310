"""How the error of a tensor or an output is measured."""
