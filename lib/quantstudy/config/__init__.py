"""What is asked: a study's parameters, and how its file is read."""
