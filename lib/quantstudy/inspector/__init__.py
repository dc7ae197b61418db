"""Asking transformers, vLLM, the quantizers and lm-eval about a plan, in a child process, with the answers cached."""
