"""Every use of torch's private API, and its lasting patches. A file declares what it ``needs``."""
