"""This module only forwards names of its package."""

from robotstack.robots import accepted_options as accepted_options
from robotstack.robots import factory_options as factory_options
from robotstack.robots import register_built_in_robots as register_built_in_robots
from robotstack.robots import register_robot as register_robot
