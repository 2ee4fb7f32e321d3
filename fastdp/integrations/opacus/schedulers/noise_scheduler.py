from fastdp.privacy.schedules import ExponentialNoise, LambdaNoise, StepNoise

__all__ = ["ExponentialNoise", "LambdaNoise", "StepNoise"]
