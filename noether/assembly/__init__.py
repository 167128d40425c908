"""From a loaded config to components. The plugin and both command lines build through this package."""
