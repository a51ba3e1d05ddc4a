"""PPO from camera images: `python baselines/ppo_rgb.py --env_id PushCube-v1`. `--help` lists the flags.

The algorithm is ppo.py's. Pixels change what the agent reads, and so its network:

- `inputs["rgb"]` is uint8 [n, height, width, 3 x cameras], and `inputs["state"]` shrinks to what a real robot knows.
- An encoder turns the images into features: that of `--encoder`, or ManiSkill's under `--preset maniskill`. No part of
  the run reads the simulator's state, unless you give `--privileged`.

To try your own, copy this file and pass `method=SmallCnn` to both calls in `main`:

    class SmallCnn(Method):
        def make_encoder(self, spec):  # From floats [n, channels, height, width] to [n, any size].
            return nn.Sequential(nn.Conv2d(spec.image_shape[2], 16, 8, 4), nn.ReLU(), nn.Flatten(), nn.LazyLinear(64))
"""

from collections.abc import Sequence

from manibench.baselines import parse_args, plain_errors, train


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with plain_errors():
        train(parse_args("rgb", argv, prog, method=None), method=None)


if __name__ == "__main__":
    main()
