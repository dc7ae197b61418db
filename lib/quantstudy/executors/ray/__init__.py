"""Studies on a Ray cluster. Ray is imported only when a study asks for it."""
