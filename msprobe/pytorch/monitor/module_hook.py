from msprobe.pytorch import TrainerMon

__all__ = ["TrainerMon"]
