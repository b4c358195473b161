"""Moving notebook code and values to the ranks, and results back."""
