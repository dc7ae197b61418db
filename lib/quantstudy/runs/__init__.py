"""What is stored: the run folder and the cache."""
