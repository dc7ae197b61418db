"""Which quantization should I serve? Measured on real vLLM, answered in one HTML report."""
