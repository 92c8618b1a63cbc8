#!/bin/sh
cat >commonest.py <<'END'
import collections
import re
import sys

print(collections.Counter(re.findall("[a-z]+", sys.stdin.read().lower())).most_common(1)[0][0])
END
