"""Differences that the two sides' stored numbers show."""
