"""Turning what many ranks write into one cell's output."""
