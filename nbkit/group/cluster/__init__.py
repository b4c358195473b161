"""Ranks on other hosts, started by the cluster's own launcher."""
