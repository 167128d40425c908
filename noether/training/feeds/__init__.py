from noether.training.feeds.feeds import Feeds, TrainingFeed

__all__ = ["Feeds", "TrainingFeed"]
