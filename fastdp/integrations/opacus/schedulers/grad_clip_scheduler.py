from fastdp.privacy.schedules import ExponentialGradClip, LambdaGradClip, StepGradClip

__all__ = ["ExponentialGradClip", "LambdaGradClip", "StepGradClip"]
