"""Calls to models: seeing them, limiting them and counting what they cost."""
