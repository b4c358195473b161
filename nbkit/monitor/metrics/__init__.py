"""Logged values: meters, the logger around a loop, its files and the history of runs.

A value goes from ``logger`` through ``buffer`` to a ``meter``, whose ``tracker`` belongs to the rank's
``run_state``. A few times a second, the logger sums that up as one of ``records``. The kernel keeps each
rank's latest record in a ``history``, and ``live_view`` draws them as a ``table`` with ``charts``.
"""
