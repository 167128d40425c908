"""Stands where the published framework has its CFD data sets, to say that this package does not."""

raise ImportError(
    "noether.data.datasets is not provided: pytest-noether leaves out the model zoo, I/O tools and CFD data sets "
    "of the published framework (emmiai-noether). "
    "Write the data set as a noether.data.Dataset, or name any PyTorch data set in the config.",
    name=__name__,
)
