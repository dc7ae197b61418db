"""From a process's log to the cause of its failure."""
