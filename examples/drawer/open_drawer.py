"""A task of your own, with a URDF, a jointed object and a mesh file. docs/custom_tasks.md goes through it."""

from dataclasses import dataclass
from pathlib import Path

from manibench.envs import tasks
from manibench.envs.tasks import Actor, Articulation, Box, Drive, Joint, JointControl, Link, Mesh, Move, Pose, Robot

HERE = Path(__file__).parent
WOOD, RED = (0.5, 0.35, 0.2), (0.8, 0.1, 0.1)


def board(half_size, centre, color=WOOD):
    return Box(half_size, pose=Pose(centre), color=color)


@tasks.register_task("OpenDrawer-v0")
@dataclass(frozen=True, kw_only=True)
class OpenDrawer(tasks.TabletopTask):
    """Hook a drawer's handle and pull it open, to show the gem inside.

    Reset: the cabinet stands at x from 15 to 20 cm, within 8 cm of y = 0.

    Success: the drawer is out by `opening` metres.
    """

    instruction = "Pull the drawer open."
    max_episode_steps = 50
    max_reward = 3.0
    sensors = tasks.base_camera(eye=(-0.1, 0.3, 0.35), target=(0.05, 0.0, 0.05))
    render_cameras = tasks.render_camera(eye=(-0.25, 0.6, 0.5), target=(0.0, 0.0, 0.15))
    contact_pairs = (("gantry/rod", "cabinet/drawer"),)

    opening: float = 0.08  # A field is an argument of make(), and of --env_kwargs.

    def robot(self):
        arm = tasks.load_urdf("gantry", HERE / "arm.urdf")
        arm = tasks.with_drives(arm, Drive(stiffness=1000.0, damping=100.0, force_limit=100.0))
        modes = {"pd_joint_delta_pos": (JointControl(("x", "y", "z"), action_range=(-0.05, 0.05), delta=True),)}
        return Robot(arm, tcp_link="rod", control_modes=modes).placed(Pose((-0.35, 0.0, 0.0)))

    def articulations(self):
        sides = (board((0.06, 0.004, 0.035), (0.0, y, 0.035)) for y in (-0.07, 0.07))
        case = Link("case", shapes=(*sides, board((0.06, 0.074, 0.004), (0.0, 0.0, 0.074))))
        tray = (
            board((0.058, 0.06, 0.003), (0.0, 0.0, 0.008)),
            *(board((0.003, 0.06, 0.028), (x, 0.0, 0.036)) for x in (-0.06, 0.055)),
            board((0.003, 0.04, 0.015), (-0.11, 0.0, 0.04), RED),
            *(board((0.025, 0.003, 0.005), (-0.085, y, 0.04), RED) for y in (-0.037, 0.037)),
        )
        slide = Joint("slide", "prismatic", axis=(-1.0, 0.0, 0.0), limits=(0.0, 0.11), damping=5.0)
        return (Articulation("cabinet", (case, Link("drawer", "case", joint=slide, shapes=tray)), kind="kinematic"),)

    def actors(self):
        gem = Mesh(HERE / "gem.obj", scale=(0.025, 0.025, 0.03), painted=True, color=(0.1, 0.8, 0.6))
        return *tasks.table_and_floor(), Actor("gem", (gem,))

    def reset(self, world, rng):
        self.reset_robot(world, rng)
        spot = rng.in_box((0.15, -0.08, 0.0), (0.2, 0.08, 0.0))
        world.articulation("cabinet").root.set_pose(spot)
        world.actor("gem").set_pose(spot + world.constant(-0.02, 0.0, 0.011), rng.yaw())

    def evaluate(self, world):
        cabinet = world.articulation("cabinet")
        pull = -world.contact_force(on=cabinet.link("drawer"), by=world.robot.tool)[:, 0]
        return {"success": cabinet.qpos[:, 0] >= self.opening, "pull": pull}

    def observe(self, world, info):
        return {"tcp_pos": world.robot.tcp.p, "pull": info["pull"]}

    def observe_state(self, world, info):
        return {"tcp_to_handle": handle(world) - world.robot.tcp.p, "opened": world.articulation("cabinet").qpos}

    def reward_terms(self, world, action, info):
        terms = {
            "reach": tasks.nearness(tasks.distance(world.robot.tcp.p, handle(world)), sharpness=10.0),
            "open": world.articulation("cabinet").qpos[:, 0] / self.opening,
        }
        return tasks.replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world, progress):
        inside = tasks.poses.join(progress.held("handle", handle(world)), world.robot.tool.q)
        pulled = inside - world.constant(self.opening + 0.03, 0, 0, 0, 0, 0, 0)
        return [Move(tasks.moves.raised(inside, 0.05)), Move(inside), Move(pulled, speed=0.2)]


def handle(world):
    """The gap between the handle and the drawer's front."""
    return world.articulation("cabinet").link("drawer").p + world.constant(-0.085, 0.0, 0.03)
