"""Why two sides differ. Nothing here changes a drift, its coverage or its tolerance."""
