"""Stands where the published framework has its I/O tools, to say that this package does not."""

raise ImportError(
    "noether.io is not provided: pytest-noether leaves out the model zoo, I/O tools and CFD datasets "
    "of the published framework (emmiai-noether). "
    "Fetch the data with a tool of your own, and read it in your dataset.",
    name=__name__,
)
