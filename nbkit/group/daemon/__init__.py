"""Groups that outlive their kernel. A daemon process owns the ranks, and kernels attach to it."""
