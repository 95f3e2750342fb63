"""Works out which commands a Bash script would run, and with which arguments, without running any of them.

`parser.py` turns the text into the records of `syntax.py`. `tracer.py` follows them, with `expansion.py` for variables
and `conditions.py` for tests. What only a real run could tell becomes a gap in the text, which `gaps.py` defines.
"""
