"""Namespace sync: sending each rank the notebook's values that its code needs and that have changed."""
