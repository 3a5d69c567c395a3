"""Turning a user's files into documents: which files are data, which split each belongs to, and what text it holds."""
