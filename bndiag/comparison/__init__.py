"""Finding where, why and by how much a reference or another runtime departs from a model."""
