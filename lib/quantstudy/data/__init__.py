"""Text and questions: the built-in ones and the user's files."""
