"""What the user can choose: by flag, by keyword or in the configuration."""
