"""What the demos share: running servers as processes, and telling a story."""
