"""The live scene, as tasks and controllers see it."""
