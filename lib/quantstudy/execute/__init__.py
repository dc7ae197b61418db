"""The steps behind the notebooks, and papermill to run them."""
