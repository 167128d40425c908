pytest_plugins = ["pytest_noether.plugin", "pytester"]
