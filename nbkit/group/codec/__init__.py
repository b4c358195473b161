"""Pickling code and values between processes: tensors as raw memory, and notebook functions by value."""
