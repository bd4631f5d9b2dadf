"""Precision and layout for code that runs operator by operator."""
