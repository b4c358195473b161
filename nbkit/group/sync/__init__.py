"""Namespace sync: sending each rank the notebook's values that its code needs and that have changed.

In the kernel, ``sender.py`` compares digests with its record in ``sent_values.py``, and packs a
``NamespaceDelta``. On the rank, ``namespace.py`` loads that, ``merger.py`` keeps whatever the rank has
trained, and a ``Receipt`` goes back with the names that the call has assigned.
"""
