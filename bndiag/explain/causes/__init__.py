"""The known causes of a difference: in a norm (`layer`), in another `step`, or in a `segment` as a whole."""
