"""Helpers that know nothing of scenes or tasks."""
