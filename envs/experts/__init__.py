"""Scripted experts: what a task's script is made of (`script`, `moves`), and what follows one (`expert`)."""
