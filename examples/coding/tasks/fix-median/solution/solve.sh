#!/bin/sh
cat >median.py <<'END'
import statistics
import sys

print(statistics.median(map(float, sys.argv[1:])))
END
