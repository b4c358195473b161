"""Watching a model's layers while it trains."""
