"""Taking, keeping and restoring snapshots.

``rank.py`` takes and restores one rank's part, with the help of ``pickler.py``. The rank's parent process
keeps that part in ``store.py``, so that it outlives the rank. ``index.py`` is the owner's list of the
snapshots.
"""
