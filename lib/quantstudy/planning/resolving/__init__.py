"""From a study's entries to schemes and workloads with every choice made."""
