"""What to do about a job, and what to tell its owner. Everything here is a pure function, with no I/O and no clock."""
