"""Reads recorded conversations, and says whether their agents are stuck."""
