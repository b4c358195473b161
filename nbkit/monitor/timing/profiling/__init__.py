"""Where each rank's time goes, and which rank holds up which.

On each rank, ``recorder`` runs torch's profiler in stretches and ``sampler`` watches the whole block, and
``rank_timeline`` reduces both to one activity at each moment. ``collective_matching`` then finds who waited
for whom, ``gaps`` fills in the time between the stretches, ``breakdown`` adds up the figures, and ``profile``
shows them.
"""
