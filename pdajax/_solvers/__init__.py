"""The outer rules, one to a file."""
