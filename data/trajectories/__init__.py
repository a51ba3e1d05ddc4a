"""ManiSkill's trajectory format. docs/formats.md describes it."""
