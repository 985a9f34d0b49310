"""The inputs of a job, and the model's runs on them, batch by batch."""
