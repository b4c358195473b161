"""Groups that outlive their kernel. A caretaker process owns the ranks, and kernels attach to it."""
