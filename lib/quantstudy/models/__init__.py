"""A model's files, config and shape, read without torch."""
