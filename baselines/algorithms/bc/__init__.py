"""Behaviour cloning of chunks of actions."""
