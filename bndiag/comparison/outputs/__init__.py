"""Comparing the outputs, in NumPy. The verdict rests on this alone; the rest of the comparison explains."""
