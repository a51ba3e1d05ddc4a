# NOT YET RUN: the project is not on GitHub so far. `.ci/run` is what checks each change, on Linux alone.
name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      WANDB_MODE: offline
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install torch==2.13.0 -e ".[dev]"
      - run: python baselines/ppo_rgb.py --env_id PushCube-v1 --num_envs 1024 --total_timesteps 16384
      - run: python -m pytest
