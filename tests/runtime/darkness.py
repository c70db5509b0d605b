"""A plug-in whose transform raises an alarm at a dark frame, and at a bright patch, such as a hand."""

import robotstack as rs

DARK = "The camera top is dark <b>: uncover it."


class Darkness(rs.Transform):
    name = "darkness"
    seen = ()

    def frame(self, camera, frame, qpos):
        red, _, blue = frame.int().unbind(-1)
        coloured = int(((red - blue).abs() > 15).sum())  # the table and the arms are grey
        if camera == "top":
            self.seen = (DARK,) * (not frame.any()) + (f"{coloured} pixels are foreign.",) * (coloured > 20)
        return frame

    @property
    def alarms(self):
        return self.seen


rs.register_transform(Darkness)
