"""Ways to store weights: the catalogue, and one module for each quantization library."""
