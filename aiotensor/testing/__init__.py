"""Tools for testing async tensor code without a GPU."""

from aiotensor._device.simulated import SimulatedDevices

__all__ = ["SimulatedDevices"]
