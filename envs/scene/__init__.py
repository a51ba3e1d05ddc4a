"""Descriptions of bodies, joints and cameras, and the files that they are read from."""
