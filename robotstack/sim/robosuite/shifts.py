from robotstack.sim.shifts import Shift

LIFT: dict[str, Shift] = {}
DOOR = PEG = CAN = SQUARE = LIFT
