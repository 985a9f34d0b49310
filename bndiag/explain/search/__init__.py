"""Finding the causes of what differs."""
