"""Jinja templates of launch scripts."""
