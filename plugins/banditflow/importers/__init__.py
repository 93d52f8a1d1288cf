"""Read the history and the models that users bring from other systems."""
