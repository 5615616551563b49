"""Pictures and the explorer."""
