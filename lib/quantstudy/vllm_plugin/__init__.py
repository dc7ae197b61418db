"""All code that runs inside vLLM's processes, and every patch to vLLM. No other package imports vLLM."""
