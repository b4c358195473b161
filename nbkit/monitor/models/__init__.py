"""What a model or a batch is made of: summaries, descriptions and estimates of memory."""
