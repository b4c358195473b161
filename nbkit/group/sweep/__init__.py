"""``Group.sweep``: ``runner`` runs the trials, and ``results`` has what users get and see of them."""
