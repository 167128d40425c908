from noether.training.callbacks.offline_loss import OfflineLossCallback

__all__ = ["OfflineLossCallback"]
