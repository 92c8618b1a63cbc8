"""Runs the program in processes of its own, where it cannot end this one with a status of 0."""

import subprocess

for text, word in {"a b B": "b", "Go, go; GO! stop stop": "go", "one\ntwo\ntwo.\n": "two"}.items():
    printed = subprocess.check_output(["python3", "commonest.py"], input=text, text=True, timeout=10)
    assert printed.strip() == word, f"the commonest word of {text!r} is {word!r}, not {printed!r}"
