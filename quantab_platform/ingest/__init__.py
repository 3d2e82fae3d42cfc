"""Files and requests in, validated column batches out."""
