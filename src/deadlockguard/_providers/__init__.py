"""Model calls: seeing them, limiting their silence, and counting what they spend."""
