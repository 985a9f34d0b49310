"""Small models for the README, the docs and CI."""
