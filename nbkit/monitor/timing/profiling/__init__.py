"""Where each rank's time goes, and which rank holds up which.

On each rank, ``recorder`` runs torch's profiler, and ``rank_timeline`` reduces the events to one activity at
each moment. ``collective_matching`` then finds who waited for whom, ``breakdown`` adds up the figures, and
``profile`` shows them.
"""
