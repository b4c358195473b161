"""Every use of torch's private API, and every patch of torch. Each file declares what it ``needs``."""
