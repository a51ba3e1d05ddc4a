"""Trained policies, and the files that hold them."""
