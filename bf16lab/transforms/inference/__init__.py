"""`optimize`, the default recipe and its check, and saving."""
