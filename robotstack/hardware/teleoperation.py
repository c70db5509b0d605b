"""This module only forwards a name of leaders.py."""

from robotstack.hardware.leaders import LeaderOperator as LeaderOperator
