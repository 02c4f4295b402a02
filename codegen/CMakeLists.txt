# The back ends and the emulator.
