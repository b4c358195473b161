"""Every use that the group makes of private torch APIs, each behind a feature check."""
