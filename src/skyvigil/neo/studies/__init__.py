"""Trade studies on the simulator."""
