"""What a model is compared with: another model, an original in its own library, or a dump."""
