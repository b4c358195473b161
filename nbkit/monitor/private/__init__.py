"""Every use that the monitor makes of private torch APIs, each behind a feature check."""
