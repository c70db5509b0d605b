"""This module only points at the new home of `record_corrections`."""

from robotstack.runtime.record import record_corrections as record_corrections
