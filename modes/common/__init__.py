"""The parts that several modes share. None of them is a mode itself."""
