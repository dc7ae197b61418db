"""Starting, proving, diagnosing and stopping vLLM servers."""
