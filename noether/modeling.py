"""Stands where the published framework has its model zoo, to say that this package does not."""

raise ImportError(
    "noether.modeling is not provided: pytest-noether leaves out the model zoo, I/O tools and CFD datasets "
    "of the published framework (emmiai-noether). "
    "Write the model as a noether.core.models.Model, or name any torch.nn.Module in the config.",
    name=__name__,
)
