"""Tasks for policies that are to move to a real robot. They are written with `manibench.envs.tasks` alone."""
