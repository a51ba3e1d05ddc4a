"""ManiSkill's tasks on a table, one in each file."""
