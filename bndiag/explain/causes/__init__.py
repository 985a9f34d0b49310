"""The known causes of a difference: `layer` has other ways to compute a batch norm, and `segment` all the rest."""
