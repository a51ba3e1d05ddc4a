"""PPO from camera images: `python baselines/ppo_rgb.py --env_id PushCube-v1`. `--help` lists the flags.

To try an idea, copy this file and replace `make_agent` or `extra_loss`. For wrappers, flags and metrics as well, copy
examples/own_method.py. docs/methods.md explains both.
"""

from collections.abc import Sequence

from manibench.baselines import default_agent, parse_args, plain_errors, train


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with plain_errors():
        train(
            parse_args("rgb", argv, prog),
            make_agent=default_agent,  # (AgentSpec) -> Agent
            extra_loss=None,  # (Agent, Minibatch, Prediction) -> scalar tensor
        )


if __name__ == "__main__":
    main()
