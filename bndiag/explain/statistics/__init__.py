"""Whether the stored statistics serve the model: its outputs on them, against those on the samples' own."""
