"""Trajectories in ManiSkill's format: NAME.h5 and NAME.json. docs/formats.md describes it."""
