"""What a task's scripted expert is written with."""
