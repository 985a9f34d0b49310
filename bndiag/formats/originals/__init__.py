"""Originals: Keras, SavedModel and TFLite models, which their own library runs for us in a child process."""
