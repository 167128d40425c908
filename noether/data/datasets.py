"""Stands where the published framework has its CFD datasets, to say that this package does not."""

raise ImportError(
    "noether.data.datasets is not provided: pytest-noether leaves out the model zoo, I/O tools and CFD datasets "
    "of the published framework (emmiai-noether). "
    "Write the dataset as a noether.data.Dataset, or name any PyTorch dataset in the config.",
    name=__name__,
)
