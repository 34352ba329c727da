"""Choosing the next token, within a request's constraints."""
