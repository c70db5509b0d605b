"""A simulated task and a visual shift of your own. List this file in ROBOTSTACK_PLUGINS to use them."""

from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP, ScriptedExpert, Waypoint
from robotstack.sim.aloha.robot import AlohaRobot, load_scene
from robotstack.sim.aloha.tasks import SHIFTS as TABLE_SHIFTS
from robotstack.sim.catalogue import register_shift, register_task
from robotstack.sim.shifts import Shift
from robotstack.sim.task import Task


class LiftCube(AlohaRobot):
    """The right arm lifts a cube 10 cm off the table."""

    episode_steps = 200

    def _scene(self):
        return load_scene("bimanual_viperx_transfer_cube.xml")  # or any mujoco.MjSpec with the two arms

    def _place_objects(self, random):
        self.data.joint("red_box_joint").qpos[:3] = random.uniform((0.0, 0.4, 0.02), (0.2, 0.6, 0.02))

    def _score(self, touching):
        """The reward, the step's success flag, and a stricter flag that is judged at the last step."""
        lifted = bool(self.data.joint("red_box_joint").qpos[2] > 0.12)
        return float(lifted), lifted, lifted and touching("red_box", "vx300s_right")

    def expert(self):
        return ScriptedExpert(self.model, self._script, self.episode_steps)

    def _script(self):
        """For each arm, the step by which the gripper is to reach each place."""
        x, y, _ = self.data.joint("red_box_joint").qpos[:3]
        return {
            "right": [
                Waypoint(70, (x - 0.01, y, 0.11), OPEN, pitch=STEEP),
                Waypoint(115, (x - 0.01, y, 0.012), OPEN, pitch=STEEP),
                Waypoint(145, (x - 0.01, y, 0.012), CLOSED, pitch=STEEP),
                Waypoint(190, (x, y, 0.2), CLOSED, pitch=STEEP),
            ],
            "left": [Waypoint(100, (-0.25, 0.5, 0.25), OPEN)],
        }


class Sunset(Shift):
    """Every light turns orange."""

    kind = "lighting"

    def apply(self, scene, options):
        for light in scene.lights:
            light.diffuse = light.diffuse * (1.3, 0.7, 0.3)


register_task(Task("lab/lift_cube", LiftCube, package="gym_aloha", shifts=TABLE_SHIFTS))
register_shift("sunset", Sunset())
