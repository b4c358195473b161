"""Logged values: meters, the logger around a loop, its files and the history of runs."""
