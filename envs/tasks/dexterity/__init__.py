"""Tasks for hands with three fingers. They are written with `manibench.envs.tasks` alone, as yours would be."""
