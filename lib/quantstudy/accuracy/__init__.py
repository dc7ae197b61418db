"""lm-eval against a running server."""
