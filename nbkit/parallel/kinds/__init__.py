"""One adapter in each file. Every file here is imported when an adapter is first asked for."""
