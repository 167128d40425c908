"""The command lines. They import torch only once the config has loaded, so that a slip is reported at once."""
