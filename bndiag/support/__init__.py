"""Files, memory and text."""
