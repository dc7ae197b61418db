"""What the notebooks do: opening a run, quantizing, and measuring a group of servers."""
