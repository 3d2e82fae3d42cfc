"""Arrays in, frozen results out. No I/O and no clock."""
