from helpers.lab import browser  # noqa: F401
