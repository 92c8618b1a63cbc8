"""Runs the program in processes of its own, where it cannot end this one with a status of 0."""

import subprocess

for numbers, median in {"4 1 3 2": 2.5, "7": 7, "9 -1 5": 5, "10 2 2 30 8 6": 7}.items():
    printed = subprocess.check_output(["python3", "median.py", *numbers.split()], timeout=10)
    assert float(printed) == median, f"the median of {numbers} is {median}, not {printed}"
