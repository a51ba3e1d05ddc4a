"""ManiSkill's own envs (SAPIEN, PhysX) behind our interface. ManiSkill is imported only where they run."""
