"""The verdict: which outputs pair, how far apart they are, and what passes. Nothing here looks for a cause."""
