"""Running the notebooks with papermill, and reading their parameters."""
