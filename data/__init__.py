"""Files of episodes: trajectories, datasets and videos."""
