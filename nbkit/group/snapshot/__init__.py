"""Pickling a rank for a snapshot, and loading it again."""
