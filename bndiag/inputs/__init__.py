"""From what the user gave, or nothing, to the batches that a model runs on."""
