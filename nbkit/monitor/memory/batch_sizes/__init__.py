"""Trying batch sizes: one trial on a rank, and the record of all. ``Group.find_batch_size`` runs them."""
