"""Starting, proving and stopping vLLM servers, from outside them."""
