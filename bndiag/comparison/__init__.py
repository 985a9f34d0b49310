"""Finding where, why and by how much a reference or another runtime differs from a model."""
