"""Running models: a `Runtime` makes the actual run, and a `Program` shows it to the analysis."""
