script: script.py 10 1000000
